"""How an offline learner does on episodes that it does not learn from."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from marlkit.core.actions import greedy_actions
from marlkit.core.algorithm import Algorithm
from marlkit.core.episodes import Episodes
from marlkit.core.policy import acting
from marlkit.core.results import Result
from marlkit.learning.batches import batch_of, episodes_for
from marlkit.learning.tasks import RewardScales

CHECKS = 10
"""In a run."""
BATCH_STEPS = 2048
MAX_BATCHES = 8
"""Of each dataset, so that a check does not grow with the data."""


@dataclass(frozen=True)
class HeldOut(Result):
    held_out_loss: float
    held_out_accuracy: float
    """The share of the recorded actions that the greedy policy takes too."""

    def summary(self) -> str:
        return f"Held out: loss {self.held_out_loss:.3f}, accuracy {self.held_out_accuracy:.1%}."


def latest_held_out(curve: Sequence[Mapping[str, float]]) -> HeldOut | None:
    rows = (row for row in reversed(curve) if "held_out_loss" in row)
    return next((HeldOut(row["held_out_loss"], row["held_out_accuracy"]) for row in rows), None)


def measure(algorithm: Algorithm, datasets: Sequence[Episodes], scales: RewardScales) -> HeldOut:
    # A copy, since a loss may update running statistics.
    learner, losses, steps, right, acted = deepcopy(algorithm), [], [], 0, 0
    policy = learner.policy
    with acting(learner):
        for task, data in enumerate(datasets):
            size = episodes_for(BATCH_STEPS, data.mean_length, data.spec)
            for first in range(0, len(data), size)[:MAX_BATCHES]:
                episodes = [data[index] for index in range(len(data))[first : first + size]]
                batch = policy.in_hindsight(batch_of(learner, data.spec, episodes, scales[task]))
                chosen = greedy_actions(policy.scores(batch.observation), batch.observation.mask)
                right += int(((chosen == batch.actions) & batch.acted).sum())
                acted += int(batch.acted.sum())
                losses.append(float(learner.loss(learner.prepare(batch))))
                steps.append(max(1, int(batch.played.sum())))
    return HeldOut(float(np.average(losses, weights=steps)), right / max(acted, 1))
