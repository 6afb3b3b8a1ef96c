"""Compare runs on one HTML page, with CSV and marl-eval's JSON."""

from argparse import Namespace
from pathlib import Path

from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output, add_seed, given


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "runs", metavar="RUNS", nargs="+", type=Path, help="folders of runs and certificates"
    )
    parser.add_argument(
        "--out", type=Path, help="a folder, or a page that ends in .html (default: runs/report)"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace files that are not a report's"
    )
    parser.add_argument(
        "--episodes", help="of random play, and of runs without an evaluation (default: 32)"
    )
    add_seed(parser, "those episodes")
    parser.add_argument(
        "--env",
        action="append",
        help="an environment of your own that runs learned in, such as my_env.py:make; repeatable",
    )
    parser.add_argument("--title", help="of the page (default: the folders' names)")


def run(arguments: Namespace) -> Output:
    from marlkit.reports.page import report

    settings = given(arguments, "out", "overwrite", "episodes", "seed", "env", "title")
    result = report(arguments.runs, progress=True, **settings)
    return Output(result.to_dict(), result.summary())
