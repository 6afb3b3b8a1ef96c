"""Type checks for the options of a constructor that has no annotations."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from marlkit import Finite, checked

_TYPES_BY_DEFAULT: dict[type, Any] = {bool: bool, str: str, int: int | Finite, float: Finite}


def check_option_types(
    constructor: Callable[..., Any], options: Mapping[str, Any], types: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert each option to its type, or raise a MarlkitError that names it.

    Args:
        constructor: The type of a parameter's default is the type of its option.
        options: By name. Those whose type is unknown are returned unchanged.
        types: By name, the types that a default does not show.
    """
    parameters = inspect.signature(constructor).parameters.values()
    types = {each.name: _TYPES_BY_DEFAULT.get(type(each.default)) for each in parameters} | {
        **types
    }
    return {name: _check_option(name, value, types.get(name)) for name, value in options.items()}


def _check_option(name: str, value: Any, expected: Any) -> Any:
    # `checked` would parse a string such as "4.10" as a number.
    is_text = isinstance(value, str) and expected in (str, str | None)
    return value if expected is None or is_text else checked(name, value, expected)
