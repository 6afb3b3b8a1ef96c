"""Go on training a saved policy in an environment."""

from argparse import Namespace
from functools import partial

import marlkit
from marlkit.cli.learning import (
    add_final_episodes,
    add_learning,
    add_run_options,
    learn_and_evaluate,
)
from marlkit.cli.parsing import Parser
from marlkit.cli.policies import add_policy_and_env, load_policy_and_env
from marlkit.cli.shared import Output, copies_of, output_folder


def add_arguments(parser: Parser) -> None:
    add_policy_and_env(parser)
    parser.add_argument("others", metavar="MORE", nargs="*", help="more environments, as tasks")
    add_learning(parser, "--steps", "team steps to play")
    add_run_options(parser)
    add_final_episodes(parser)


def run(arguments: Namespace) -> Output:
    policy, env = load_policy_and_env(arguments)
    envs = [env, *(copies_of(other, arguments) for other in arguments.others)]
    out = output_folder(arguments, arguments.policy.stem, "finetuned")
    return learn_and_evaluate(partial(marlkit.finetune, policy), envs, out, arguments)
