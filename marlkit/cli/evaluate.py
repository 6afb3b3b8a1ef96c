"""Measure a policy's return."""

from argparse import Namespace

import marlkit
from marlkit.cli.parsing import Parser
from marlkit.cli.policies import add_policy_and_env, add_pymarl_options, load_policy_and_env
from marlkit.cli.shared import Output, add_seed, given


def add_arguments(parser: Parser) -> None:
    add_policy_and_env(parser)
    parser.add_argument("--episodes", help="how many to play (default: 32)")
    parser.add_argument(
        "--explore", dest="greedy", action="store_false", help="choose actions as `collect` does"
    )
    add_seed(parser)
    add_pymarl_options(parser)


def run(arguments: Namespace) -> Output:
    policy, env = load_policy_and_env(arguments)
    settings = given(arguments, "episodes", "seed", "greedy")
    evaluation = marlkit.evaluate(policy, env, progress=True, **settings)
    return Output({"env": env.env, **evaluation.to_dict()}, evaluation.summary())
