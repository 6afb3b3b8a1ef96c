"""Check an environment, an algorithm or a saved policy. Exits with 1 if that finds a fault."""

from argparse import Namespace
from pathlib import Path

from marlkit.cli.parsing import Parser, flag_for
from marlkit.cli.policies import POLICY, add_pymarl_options, load
from marlkit.cli.shared import Output, add_copies, add_seed, copies_of, given
from marlkit.core.errors import MarlkitError
from marlkit.core.registry import ALGORITHMS, plugin_names

_FOR_ENV, _FOR_FILE = ("episodes", "max_steps"), ("inputs", "logits")
_FOR_COPIES = ("env_option", "copies", "workers", "hang_seconds")


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "env", metavar="ENV", nargs="?", help="the environment to check, or to check them in"
    )
    parser.add_argument("--algorithm", help="train it briefly, and check it and its policy")
    parser.add_argument("--policy", type=Path, help=f"check {POLICY}")
    parser.set_defaults(device=None)
    parser.add_argument("--episodes", help="random episodes to play in ENV, twice (default: 8)")
    parser.add_argument("--max-steps", help="where to stop each of them (default: 1000)")
    add_seed(parser)
    add_copies(parser)
    add_pymarl_options(parser)
    parser.accept_algorithm_options()


def run(arguments: Namespace) -> Output:
    _refuse_mistakes(arguments)
    from marlkit.testing import Check, check_env, check_policy

    env = copies_of(arguments.env, arguments) if arguments.env else None
    check: Check
    if arguments.algorithm:
        check = check_policy(arguments.algorithm, env, arguments.seed, **arguments.options)
    elif arguments.policy:
        check = check_policy(load(arguments), env, arguments.seed)
    elif env:
        check = check_env(env, **given(arguments, "seed", *_FOR_ENV))
    else:
        raise MarlkitError("Name ENV, --algorithm NAME or --policy PATH. See --help.")
    return Output(check.to_dict(), check.summary())


def _refuse_mistakes(arguments: Namespace) -> None:
    if arguments.env in plugin_names(ALGORITHMS):
        raise MarlkitError(f"{arguments.env} is an algorithm: use --algorithm {arguments.env}.")
    if arguments.algorithm:
        subject, unused = "an algorithm", [*given(arguments, "policy", *_FOR_ENV, *_FOR_FILE)]
        unused += arguments.options.keys() & {"env"}
    elif arguments.policy:
        subject, unused = "a policy", [*given(arguments, *_FOR_ENV), *arguments.options]
    else:
        subject, unused = "an environment", [*given(arguments, *_FOR_FILE), *arguments.options]
    if unused:
        raise MarlkitError(
            f"There is no flag {flag_for(unused[0])} for checking {subject}. See --help."
        )
    for name in () if arguments.env else given(arguments, *_FOR_COPIES):
        raise MarlkitError(f"{flag_for(name)} needs ENV.")
