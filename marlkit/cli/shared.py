"""What several commands share."""

import re
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import marlkit
from marlkit.cli.parsing import Parser, flag_for
from marlkit.core.errors import MarlkitError
from marlkit.envs.name_options import with_typed_options

RUNS = Path("runs")


@dataclass(frozen=True)
class Output:
    fields: dict[str, Any]
    """Printed with --json."""
    text: str


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Those of the flags that have a value. The function that gets them checks and parses it."""
    return {name: vars(arguments)[name] for name in names if vars(arguments)[name] is not None}


def add_seed(parser: Parser, of: str = "all randomness") -> None:
    parser.add_argument("--seed", default=0, help=f"the seed of {of} (default: 0)")


def add_out(parser: Parser) -> None:
    parser.add_argument(
        "--out", type=Path, help="the folder to write (default: a new one in runs/)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace what --out holds")


def add_copies(parser: Parser) -> None:
    """The flags that `copies_of` reads."""
    parser.add_argument(
        "--env-option",
        action="append",
        metavar="KEY=VALUE",
        help="an argument of ENV's constructor, such as max_steps=80; may be repeated",
    )
    parser.add_argument("--copies", help="episodes played side by side (default: set by ENV)")
    parser.add_argument("--workers", help="processes that hold the copies (default: set by ENV)")
    parser.add_argument("--hang-seconds", help="how long a worker may take to step (default: 600)")


def copies_of(env: str, arguments: Namespace) -> "marlkit.Copies":
    name = with_typed_options(env, arguments.env_option) if arguments.env_option else env
    return marlkit.Copies(name, **given(arguments, "copies", "workers", "hang_seconds"))


def output_folder(arguments: Namespace, *words: str) -> Path:
    """--out, or else a new directory named after `words`, which is removed if it stays empty."""
    from marlkit.core.output_directories import reserve_directory

    if arguments.out is not None:
        return Path(arguments.out)
    stem = re.sub(r"[^\w.]+", "-", "-".join(words))[:100]
    exit_stack: ExitStack = arguments.exit_stack
    return exit_stack.enter_context(reserve_directory(RUNS, stem))


def checked_output_folder(arguments: Namespace, *words: str) -> Path:
    from marlkit.core.files import check_output_folder

    out = output_folder(arguments, *words)
    check_output_folder(out, arguments.overwrite)
    return out


def lock_output_directory(arguments: Namespace, *words: str) -> Path:
    """Like `checked_output_folder`, and lock the directory until the command ends."""
    from marlkit.core.files import check_output_folder
    from marlkit.core.output_directories import lock_directory

    out = checked_output_folder(arguments, *words)
    arguments.exit_stack.enter_context(lock_directory(out, "command"))
    # Another command may have finished before the lock was acquired.
    check_output_folder(out, arguments.overwrite)
    return out


def reject_flags(arguments: Namespace, names: Iterable[str], reason: str) -> None:
    """Raise if the user provided any of the flags `names`. `reason` follows the flag."""
    for name in given(arguments, *names):
        raise MarlkitError(f"{flag_for(name)} {reason}")
