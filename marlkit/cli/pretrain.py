"""Train a policy on datasets."""

from argparse import Namespace
from itertools import cycle

import marlkit
from marlkit.cli.datasets import add_dataset, load
from marlkit.cli.learning import add_learning, add_room, add_run_options, run_settings
from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output, output_folder


def add_arguments(parser: Parser) -> None:
    parser.add_argument("algorithm", metavar="ALGORITHM", help="see `marlkit list`")
    add_dataset(parser, "datasets", nargs="+")
    add_learning(parser, "--updates", "gradient steps")
    parser.add_argument(
        "--env",
        action="append",
        help="the environment that the data is of, for its blocks; once, or for each dataset",
    )
    add_room(parser)
    add_run_options(parser)


def run(arguments: Namespace) -> Output:
    paths, envs = arguments.datasets, arguments.env or [None]
    if len(envs) not in (1, len(paths)):
        raise marlkit.MarlkitError(f"There are {len(envs)} of --env for {len(paths)} datasets.")
    data = [load(path, arguments, env) for path, env in zip(paths, cycle(envs))]
    out = output_folder(arguments, arguments.algorithm, "pretrained")
    report = marlkit.pretrain(arguments.algorithm, data, **run_settings(arguments, out)).report
    episodes = sum(map(len, data))
    fields, held_out = (report.to_dict(), f" {report.summary()}") if report else ({}, "")
    return Output(
        {"out": str(out), "episodes": episodes, **fields},
        f"Pre-trained on {episodes:,} episodes.{held_out}\nSaved to {out}",
    )
