"""Keep a dataset's episodes by return, length or outcome."""

from argparse import BooleanOptionalAction, Namespace

from marlkit.cli.datasets import add_dataset, load, saved
from marlkit.cli.parsing import Parser, flag_for
from marlkit.cli.shared import Output, add_out, checked_output_folder, given

LIMITS = {
    "min_return": "keep returns of at least this",
    "max_return": "keep returns of at most this",
    "min_length": "keep episodes of at least this many steps",
    "max_length": "keep episodes of at most this many steps",
    "best": "then keep this share with the highest returns, such as 0.1",
}


def add_arguments(parser: Parser) -> None:
    add_dataset(parser)
    parser.add_argument("--won", action=BooleanOptionalAction, help="keep the wins, or the losses")
    for name, meaning in LIMITS.items():
        parser.add_argument(flag_for(name), help=meaning)
    add_out(parser)


def run(arguments: Namespace) -> Output:
    out = checked_output_folder(arguments, arguments.dataset.stem, "filtered")
    data = load(arguments.dataset, arguments).filter(**given(arguments, "won", *LIMITS))
    return saved(data, out, arguments)
