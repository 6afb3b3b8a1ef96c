"""`evaluate` and `collect`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from marlkit.core.actions import epsilon_greedy_actions, greedy_actions, sampled_actions
from marlkit.core.env import ABORTED, UNDECIDED, TeamEnv
from marlkit.core.episodes import Shard
from marlkit.core.files import check_output_folder
from marlkit.core.options import Fraction, Seed, checked
from marlkit.core.policy import Policy
from marlkit.core.results import Result
from marlkit.data.dataset import Dataset, open_folder
from marlkit.data.growing import growing_folder
from marlkit.envs.opening import EnvLike, open_env
from marlkit.learning.progress import ReportProgress, progress_bar, unreported
from marlkit.learning.recording import record, record_into
from marlkit.learning.rollout import (
    Choose,
    Outcomes,
    Watch,
    rollout,
    unwatched,
    waves,
)
from marlkit.learning.seeds import SeedRange
from marlkit.nets.plain import PolicyLike, fit_policy

EpisodeCount = Annotated[int, Meta(ge=1, le=10_000_000)]
EPSILON = 0.05


@dataclass(frozen=True)
class Evaluation(Result):
    episodes: int
    """Those that the environment did not abort, unless it aborted all."""
    mean_return: float
    mean_length: float
    win_rate: float | None
    """None if the environment never says who won."""
    returns: tuple[float, ...] = field(repr=False)

    def summary(self) -> str:
        wins = "" if self.win_rate is None else f", win rate {self.win_rate:.1%}"
        return (
            f"Mean return {self.mean_return:.2f} (standard deviation {np.std(self.returns):.2f}) "
            f"over {self.episodes:,} episodes, mean length {self.mean_length:.1f}{wins}."
        )


def evaluate(
    policy: PolicyLike,
    env: EnvLike,
    episodes: int = 32,
    seed: int = 0,
    *,
    greedy: bool = True,
    progress: bool = False,
) -> Evaluation:
    """Play `episodes` episodes: greedily, or else as `collect` does."""
    episodes, seed = checked("episodes", episodes, EpisodeCount), checked("seed", seed, Seed)
    with open_env(env) as (team, _), progress_bar("Evaluating", progress) as report:
        player = fit_policy(policy, team.spec)
        seeds = SeedRange.EVALUATION.derive_seeds(seed, episodes)
        choose = chooser(player, greedy, EPSILON, seed)
        return evaluation_of(play(team, player, seeds, choose, report))


def play(
    team: TeamEnv,
    policy: Policy,
    seeds: NDArray[np.int64],
    choose: Choose,
    report: ReportProgress = unreported,
    watch: Watch = unwatched,
) -> Outcomes:
    """Play an episode from each seed."""
    outcomes = []
    for wave in waves(team, policy, len(seeds)):
        outcomes.append(vars(rollout(team, policy, seeds, wave, choose, watch)).values())
        report(wave.stop / len(seeds), f"{wave.stop:,} episodes")
    return Outcomes(*map(np.concatenate, zip(*outcomes, strict=True)))


def evaluation_of(outcomes: Outcomes) -> Evaluation:
    """Aborted episodes are left out, since their returns are partial, unless all were aborted."""
    is_complete = outcomes.won != ABORTED
    included = is_complete | ~is_complete.any()
    won, returns = outcomes.won[is_complete], outcomes.returns[included]
    return Evaluation(
        episodes=len(returns),
        mean_return=float(returns.mean()),
        mean_length=float(outcomes.lengths[included].mean()),
        win_rate=None if (won == UNDECIDED).all() else float((won == 1).mean()),
        returns=tuple(returns.tolist()),
    )


def collect(
    policy: PolicyLike,
    env: EnvLike,
    episodes: int = 1000,
    seed: int = 0,
    *,
    greedy: bool = False,
    epsilon: float = EPSILON,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Dataset:
    """Record a dataset.

    Unless `greedy`, a policy with logits samples from them, and one with values takes a random
    legal action with probability `epsilon`.

    With `out`, episodes go to that folder as they end, and an interruption keeps them. With
    `overwrite`, a dataset that is there stays until the last episode is on disk.
    """
    episodes, seed = checked("episodes", episodes, EpisodeCount), checked("seed", seed, Seed)
    epsilon = checked("epsilon", epsilon, Fraction)
    if out is not None:
        check_output_folder(Path(out), overwrite)
    with open_env(env) as (team, label), progress_bar("Recording", progress) as report:
        player = fit_policy(policy, team.spec)
        seeds = SeedRange.TRAINING.derive_seeds(seed, episodes)
        choose = chooser(player, greedy, epsilon, seed)
        shards: list[Shard] = []
        done = 0

        def keep(shard: Shard) -> None:
            nonlocal done
            store(shard)
            done += len(shard.lengths)
            report(done / episodes, f"{done:,} episodes")

        if out is None:
            store: Callable[[Shard], None] = shards.append
            for shard in record(team, player, seeds, choose):
                keep(shard)
            return Dataset(team.spec, shards, label.name)
        with growing_folder(Path(out), team.spec, label.name, overwrite) as store:
            record_into(keep, team, player, seeds, choose)
    return open_folder(Path(out))


def chooser(policy: Policy, greedy: bool, epsilon: float, seed: int) -> Choose:
    if greedy:
        return greedy_actions
    # Not the stream of `seed` itself, which the first episode's environment may draw from.
    rng = np.random.default_rng(seed).spawn(1)[0]
    if policy.stochastic:
        return partial(sampled_actions, rng=rng)
    return partial(epsilon_greedy_actions, rng=rng, epsilon=epsilon)
