"""Record a dataset of a policy's episodes."""

from argparse import Namespace

import marlkit
from marlkit.cli.parsing import Parser
from marlkit.cli.policies import add_policy_and_env, add_pymarl_options, load_policy_and_env
from marlkit.cli.shared import Output, add_out, add_seed, given, output_folder, reject_flags


def add_arguments(parser: Parser) -> None:
    add_policy_and_env(parser)
    parser.add_argument("--episodes", help="how many to record (default: 1000)")
    parser.add_argument("--greedy", action="store_true", help="neither sample nor explore")
    parser.add_argument("--epsilon", help="a value policy's chance of exploring (default: 0.05)")
    add_seed(parser)
    add_out(parser)
    add_pymarl_options(parser)
    parser.epilog = (
        "Episodes are saved as they end, and an interruption keeps them. With --overwrite, the "
        "old dataset stays until the last new episode is on disk."
    )


def run(arguments: Namespace) -> Output:
    if arguments.greedy:
        reject_flags(arguments, ["epsilon"], "does not apply with --greedy, which never explores.")
    policy, env = load_policy_and_env(arguments)
    out = output_folder(arguments, arguments.policy.stem, "dataset")
    settings = given(arguments, "episodes", "seed", "greedy", "epsilon", "overwrite")
    data = marlkit.collect(policy, env, out=out, progress=True, **settings)
    return Output(
        {
            "out": str(out),
            "episodes": len(data),
            "steps": data.steps,
            "mean_return": data.mean_return,
        },
        f"{len(data):,} episodes, {data.steps:,} steps, mean return {data.mean_return:.2f}.\n"
        f"Saved to {out}",
    )
