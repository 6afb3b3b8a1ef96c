"""Train a policy from scratch."""

from argparse import Namespace
from functools import partial

import marlkit
from marlkit.cli.learning import (
    add_final_episodes,
    add_learning,
    add_room,
    add_run_options,
    learn_and_evaluate,
)
from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output, add_copies, copies_of, output_folder


def add_arguments(parser: Parser) -> None:
    parser.add_argument("algorithm", metavar="ALGORITHM", help="see `marlkit list`")
    parser.add_argument("envs", metavar="ENV", nargs="+", help="one or several tasks")
    add_copies(parser)
    add_learning(parser, "--steps", "team steps to play")
    add_room(parser)
    add_run_options(parser)
    add_final_episodes(parser)


def run(arguments: Namespace) -> Output:
    out = output_folder(arguments, arguments.algorithm, *arguments.envs)
    envs = [copies_of(env, arguments) for env in arguments.envs]
    return learn_and_evaluate(partial(marlkit.train, arguments.algorithm), envs, out, arguments)
