"""The `marlkit` command."""

import contextlib
import io
import json
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from marlkit.cli import (
    attack,
    certify,
    check,
    collect,
    demo,
    evaluate,
    filtering,
    finetune,
    harden,
    join,
    listing,
    pretrain,
    report,
    rerun,
    split,
    summarise,
    sweep,
    tiers,
    train,
)
from marlkit.cli.parsing import Parser, flag_for
from marlkit.core.errors import MarlkitError, unknown_name
from marlkit.core.terminal import escape_control_characters

COMMANDS = {
    "demo": demo,
    "list": listing,
    "check": check,
    "train": train,
    "collect": collect,
    "tiers": tiers,
    "summarise": summarise,
    "filter": filtering,
    "split": split,
    "join": join,
    "pretrain": pretrain,
    "finetune": finetune,
    "rerun": rerun,
    "evaluate": evaluate,
    "harden": harden,
    "certify": certify,
    "attack": attack,
    "sweep": sweep,
    "report": report,
}
CHECK_FAILED, USER_ERROR, INTERRUPTED = 1, 2, 130
_UNKNOWN_FLAG = re.compile(r"(?:Unknown option '(?:--)?|There is no flag --)([\w-]+)['.]")


def parse(words: Sequence[str]) -> Namespace:
    if not words or words[0].startswith("-"):
        overview = Parser(
            prog="marlkit",
            description="Train, pre-train, fine-tune and certify cooperative multi-agent policies.",
        )
        overview.add_argument("--version", action="version", version=version("marlkit"))
        commands = overview.add_subparsers(metavar="COMMAND", title="commands")
        for name, module in COMMANDS.items():
            commands.add_parser(name, help=module.__doc__)
        overview.parse_args(words[:1] or ["--help"])
    if words[0] not in COMMANDS:
        raise unknown_name("command", words[0], COMMANDS)
    return _build_parser(words[0]).parse_command(words[1:])


def _build_parser(command: str) -> Parser:
    module = COMMANDS[command]
    parser = Parser(prog=f"marlkit {command}", description=module.__doc__)
    module.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe's encoding may lack σ and ℓ, as on Windows.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if argv is None else argv
    try:
        arguments = parse(words)
        # Environments may print, and standard output is for the result alone.
        with (
            contextlib.redirect_stdout(sys.stderr),
            _escape_warnings(),
            contextlib.ExitStack() as arguments.exit_stack,
        ):
            output = arguments.run(arguments)
    except (MarlkitError, OSError) as error:
        _print_error(_describe_misplaced_flag(error, words) or str(error), error)
        return USER_ERROR
    except KeyboardInterrupt as error:
        _print_error("interrupted.", error)
        return INTERRUPTED
    except SystemExit as error:
        if hasattr(error, "__notes__"):
            _print_error("terminated.", error)
        raise
    print(json.dumps(output.fields, allow_nan=False) if arguments.json else _escape(output.text))
    return CHECK_FAILED if output.fields.get("passed") is False else 0


def _describe_misplaced_flag(error: Exception, words: Sequence[str]) -> str | None:
    """A better message, if `error` is about a flag in `words` that only other commands have."""
    match = _UNKNOWN_FLAG.match(str(error))
    if not match or (flag := flag_for(match[1])) not in (each.partition("=")[0] for each in words):
        return None
    owners = [command for command in COMMANDS if _build_parser(command).has_flag(flag)]
    if not owners or words[0] in owners:
        return None
    # A suggestion helps if it is a form of the same word, as seeds is of seed.
    suggestion = re.search(rf"Did you mean '-*{match[1][:4]}.*", str(error))
    fix = suggestion[0] if suggestion else f"See `marlkit {words[0]} --help`."
    return f"`marlkit {words[0]}` has no flag {flag}, which is for {', '.join(owners)}. {fix}"


def _print_error(message: str, error: BaseException) -> None:
    """One line, which ends with the notes on what was kept of the interrupted work."""
    line = " ".join(["marlkit:", message, *getattr(error, "__notes__", [])])
    print(_escape(" ".join(line.split())), file=sys.stderr)


def _escape(text: str) -> str:
    """All that a command prints passes through this, since it may quote paths and files."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


@contextlib.contextmanager
def _escape_warnings() -> Iterator[None]:
    original = warnings.formatwarning
    warnings.formatwarning = lambda *args, **kwargs: _escape(original(*args, **kwargs))
    try:
        yield
    finally:
        warnings.formatwarning = original
