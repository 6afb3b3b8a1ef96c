"""Copies of a policy from along its training run, and what each of them earns."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from marlkit.core.policy import Policy
from marlkit.envs.opening import EnvLike, open_env
from marlkit.learning.playing import EPSILON, chooser, play
from marlkit.learning.progress import progress_bar
from marlkit.learning.seeds import SeedRange
from marlkit.learning.sources import Metrics

MOST_STAGES = 32


@dataclass(frozen=True)
class Stage:
    policy: Policy
    steps: int
    """Those that it has learned from."""
    training_return: float


class Stages:
    """Keeps the first stage, and others that cover the run's returns evenly."""

    def __init__(self) -> None:
        self._kept: list[Stage] = []
        self._steps = 0

    def watch(self, metrics: Metrics, policy: Policy) -> None:
        if "mean_return" not in metrics:
            return
        self._kept.append(Stage(deepcopy(policy).eval(), self._steps, metrics["mean_return"]))
        self._steps = int(metrics["steps"])
        if len(self._kept) >= MOST_STAGES:
            # Drop the stage that leaves the smallest gap between its neighbours in return.
            returns = np.array([stage.training_return for stage in self._kept])
            order = returns.argsort(kind="stable")
            inner, gaps = order[1:-1], returns[order[2:]] - returns[order[:-2]]
            del self._kept[inner[np.where(inner == 0, np.inf, gaps).argmin()]]

    def ending_with(self, trained: Policy) -> list[Stage]:
        return [*self._kept, Stage(trained, self._steps, np.nan)]


def trial_returns(
    stages: Sequence[Stage], env: EnvLike, episodes: int, seed: int, progress: bool
) -> NDArray[np.float64]:
    """`[stages, episodes]`, played as `collect` plays, which is not how every learner explores."""
    seeds, returns = SeedRange.VALIDATION.derive_seeds(seed, episodes), []
    with open_env(env) as (team, _), progress_bar("Trying", progress) as report:
        for done, stage in enumerate(stages, 1):
            choose = chooser(stage.policy, False, EPSILON, seed)
            returns.append(play(team, stage.policy, seeds, choose).returns)
            report(done / len(stages), f"{done} stages")
    return np.array(returns)
