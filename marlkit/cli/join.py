"""Join datasets of one task."""

from argparse import Namespace

import marlkit
from marlkit.cli.datasets import add_dataset, load, saved
from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output, add_out, checked_output_folder


def add_arguments(parser: Parser) -> None:
    add_dataset(parser, "datasets", nargs="+")
    add_out(parser)


def run(arguments: Namespace) -> Output:
    out = checked_output_folder(arguments, arguments.datasets[0].stem, "joined")
    data = marlkit.join_datasets([load(path, arguments) for path in arguments.datasets])
    return saved(data, out, arguments)
