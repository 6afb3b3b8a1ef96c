"""Train a teacher, and record poor, medium and good datasets from its stages."""

from argparse import Namespace

import marlkit
from marlkit.cli.learning import add_learning, learning_settings
from marlkit.cli.parsing import Parser
from marlkit.cli.shared import Output, add_copies, copies_of, given, output_folder


def add_arguments(parser: Parser) -> None:
    parser.add_argument("env", metavar="ENV", help="see `marlkit list`")
    parser.add_argument("--episodes", help="how many to record for each tier (default: 1000)")
    parser.add_argument("--algorithm", help="another teacher than the default; see `marlkit list`")
    parser.add_argument("--trial-episodes", help="played to rank each stage (default: 100)")
    add_copies(parser)
    add_learning(parser, "--steps", "team steps of training")


def run(arguments: Namespace) -> Output:
    out = output_folder(arguments, arguments.env, "tiers")
    settings = learning_settings(arguments, out)
    settings |= given(arguments, "episodes", "algorithm", "trial_episodes")
    tiers = marlkit.collect_tiers(copies_of(arguments.env, arguments), **settings)
    return Output({"out": str(out), **tiers.to_dict()}, f"{tiers.summary()}\n\nSaved to {out}")
