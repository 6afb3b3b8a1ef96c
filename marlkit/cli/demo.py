"""Pre-train, fine-tune, harden, certify and attack a team in the SMAC simulator."""

from argparse import Namespace
from pathlib import Path

from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output, add_out, add_seed, output_folder


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--quick", action="store_true", help="a tiny run, to check an install")
    add_seed(parser)
    add_out(parser)


def run(arguments: Namespace) -> Output:
    from marlkit.experiments.demo import run_demo

    out = output_folder(arguments, "demo")
    demo = run_demo(
        out,
        seed=arguments.seed,
        quick=arguments.quick,
        overwrite=arguments.overwrite,
        progress=True,
    )
    files = (
        f"{out} holds results.md, episode.gif, the dataset, the policies and their certificates."
    )
    page = f"Open the report in a browser: {Path(demo.page).absolute().as_uri()}"
    return Output(demo.to_dict(), f"\n{demo.summary()}\n\n{files}\n{page}")
