"""Names that carry their constructor's options, as in `Switch2-v0(max_steps=80)`."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from marlkit.core.errors import MarlkitError

MAX_NAME_LENGTH = 4096
# Only a file's path, or `FILE.py:NAME`, may contain parentheses.
_BARE_NAME = re.compile(r"[^(]*|.*\.[a-z]\w*(:\w+)?", re.DOTALL | re.IGNORECASE)
_WORD = re.compile(r"[\w-]*")
_NOT_LITERAL = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)


def split_name(name: str) -> tuple[str, dict[str, Any]]:
    """The bare name and its options. Nothing is evaluated but literals."""
    if not isinstance(name, str):
        raise MarlkitError(f"An environment's name is a string, not a {type(name).__name__}.")
    if len(name) > MAX_NAME_LENGTH:
        raise MarlkitError(f"An environment's name has at most {MAX_NAME_LENGTH} characters.")
    indices = [index for index, character in enumerate(name + "(") if character == "("]
    candidates = [name[:index] for index in indices if _BARE_NAME.fullmatch(name, 0, index)]
    for bare in candidates:
        if bare == name:
            return bare, {}
        if name.rstrip().endswith(")"):
            with suppress(*_NOT_LITERAL):
                return bare, _keywords(name.removeprefix(bare))
    raise MarlkitError(
        f"Cannot read the options in {name!r}. Write each once, as a Python literal: "
        f"{candidates[-1]}(size=3, wrap=False, mode='easy')."
    )


def _keywords(brackets: str) -> dict[str, Any]:
    match ast.parse(f"make{brackets}", mode="eval").body:
        case ast.Call(func=ast.Name(), args=[], keywords=keywords):
            options = {each.arg: ast.literal_eval(each.value) for each in keywords if each.arg}
            if len(options) == len(keywords):
                return options
    raise ValueError(brackets)


def join_name(bare: str, options: Mapping[str, Any]) -> str | None:
    """The one name for these options, in whatever order. None unless they are all literals."""
    listed = ", ".join(f"{key}={options[key]!r}" for key in sorted(options))
    name = f"{bare}({listed})" if options else bare
    try:
        return name if split_name(name) == (bare, options) else None
    except ValueError:
        return None


def task_name(bare: str, options: Mapping[str, Any]) -> str | None:
    """How it is drawn is no part of the task, and a saved policy should not open windows."""
    return join_name(bare, {key: options[key] for key in options if key != "render_mode"})


def with_typed_options(name: str, settings: list[str]) -> str:
    """`name` with more options, each typed as `key=value`. A value that is no literal is text."""
    bare, options = split_name(name)
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise MarlkitError(f"An environment's option is written key=value, not {setting!r}.")
        try:
            # As text, "false" would count as true.
            is_constant = text.lower() in ("true", "false", "none")
            options[key] = ast.literal_eval(text.capitalize() if is_constant else text)
        except _NOT_LITERAL:
            options[key] = text
    if joined := join_name(bare, options):
        return joined
    raise MarlkitError(f"A name cannot hold these options: {' '.join(settings)[:200]}.")


def check_stored_name(name: str, file: object, fix: str = "add it as ENV") -> str:
    """`name`, if it is safe to open although `file` chose it, and not the user.

    It may name an installed plugin's environment, with numbers and plain words as options.
    """
    bare, options = split_name(name)
    if ":" in bare:
        danger = "a name that imports code"
    elif not _is_plain(list(options.values())):
        danger = "whose options could name a file or code"
    else:
        return name
    raise MarlkitError(f"{file} names {name!r}, {danger}. If you trust that, {fix}.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value))
    return value is None or isinstance(value, int | float)
