"""What the commands that learn share."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import marlkit
from marlkit.cli.parsing import Parser, StoreOption
from marlkit.cli.shared import Output, add_out, add_seed, given
from marlkit.core.errors import MarlkitError

_SET_HERE = ("algorithm", "callback", "data", "env", "policy", "progress", "room", "settings")


def add_learning(parser: Parser, length: str, meaning: str) -> None:
    parser.add_argument(length, action=StoreOption, help=meaning)
    add_seed(parser)
    add_out(parser)
    parser.accept_algorithm_options()


def add_run_options(parser: Parser) -> None:
    parser.add_argument(
        "--resume", action="store_true", help="go on with the run in --out, if there is one"
    )
    parser.add_numbers("--reward-scales", "a factor for each task (default: equal ranges)")


def add_room(parser: Parser) -> None:
    parser.add_argument(
        "--room", action="append", metavar="ENV", help="make room for ENV too; may be repeated"
    )


def add_final_episodes(parser: Parser) -> None:
    parser.add_argument(
        "--episodes", default=32, help="of the evaluation at the end; 0 for none (default: 32)"
    )


def learning_settings(arguments: Namespace, out: Path) -> dict[str, Any]:
    """The keyword arguments for `train`, `pretrain` or `finetune`."""
    for name in arguments.options:
        if name in _SET_HERE:
            raise MarlkitError(f"There is no flag --{name}. See --help.")
    # StoreOption leaves None under its own name.
    flags = given(arguments, *vars(arguments).keys() & {"seed", "room", "reward_scales"})
    own = {"out": out, "overwrite": arguments.overwrite, "progress": True}
    return {**arguments.options, **flags, **own}


def run_settings(arguments: Namespace, out: Path) -> dict[str, Any]:
    """`learning_settings`, for a command that has `add_run_options`."""
    if arguments.resume and arguments.out is None:
        raise MarlkitError("Resuming needs the run's folder: pass --out.")
    return learning_settings(arguments, out) | {"resume": arguments.resume}


def learn_and_evaluate(
    learn: Callable[..., "marlkit.Policy"],
    envs: Sequence["marlkit.Copies"],
    out: Path,
    arguments: Namespace,
) -> Output:
    """The work of `train` and `finetune`. The first task's figures also stand at the top."""
    from marlkit.core.options import checked
    from marlkit.learning.playing import EpisodeCount

    # Checked first, so that a mistake here does not show only after the training.
    wanted = str(arguments.episodes) != "0"
    episodes = checked("episodes", arguments.episodes, EpisodeCount) if wanted else 0
    policy = learn(envs, **run_settings(arguments, out))
    if not episodes:
        return Output({"out": str(out)}, f"Saved to {out}")
    played = [
        (env.env, marlkit.evaluate(policy, env, episodes, arguments.seed, progress=True))
        for env in envs
    ]
    tasks = [{"env": name, **evaluation.to_dict()} for name, evaluation in played]
    lines = [f"{name}: " * (len(envs) > 1) + evaluation.summary() for name, evaluation in played]
    fields = {"out": str(out), **tasks[0], **({"tasks": tasks} if len(envs) > 1 else {})}
    return Output(fields, "\n".join([*lines, f"Saved to {out}"]))
