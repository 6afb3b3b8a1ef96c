"""Show a dataset's size, returns, lengths and wins."""

from argparse import Namespace

from marlkit.cli.datasets import add_dataset, load
from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output, given


def add_arguments(parser: Parser) -> None:
    add_dataset(parser)
    parser.add_argument("--bins", help="the most bars in the histogram (default: 12)")


def run(arguments: Namespace) -> Output:
    summary = load(arguments.dataset, arguments).summarise(**given(arguments, "bins"))
    return Output(summary.to_dict(), summary.summary())
