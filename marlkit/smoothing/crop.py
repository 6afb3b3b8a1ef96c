"""CROP (Wu et al., 2022), the baseline that smooths action values where we count votes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.special import ndtri
from torch import Tensor

from marlkit.core.actions import Actions, Masks, Scores, greedy_actions, read_totals
from marlkit.core.env import TeamEnv
from marlkit.core.policy import Policy
from marlkit.learning.rollout import rollout
from marlkit.smoothing.bounds import Floats
from marlkit.smoothing.gates import Gate
from marlkit.smoothing.views import View


@dataclass
class ValueGate(Gate):
    """CROP's policy plays the action of highest mean value, with values clipped to `limits`."""

    limits: tuple[float, float]

    def measure(self, views: Sequence[View], masks: Masks, slack: Floats) -> tuple[Floats, Floats]:
        totals = (self.tally(views, chunk, self._scaled) for chunk in self.bank.chunks)
        means = read_totals(reduce(Tensor.add, totals)) / self.bank.size
        hoeffding = math.sqrt(math.log(1 / self.delta) / (2 * self.bank.size))
        lead = ndtri((means.max(-1) - hoeffding).clip(min=0))
        return lead, ndtri((means + hoeffding).clip(max=1))

    def _scaled(self, scores: Tensor, masks: Tensor) -> Tensor:
        low, high = self.limits
        return ((scores.double().clamp(low, high) - low) / (high - low)).sum(0).where(masks, 0)


def observed_limits(policy: Policy, team: TeamEnv, seed: int) -> tuple[float, float]:
    """The least and largest value of a legal action, in an episode without noise."""
    values = []

    def choose(scores: Scores, masks: Masks) -> Actions:
        values.append(scores[masks])
        return greedy_actions(scores, masks)

    rollout(team, policy, np.array([seed]), range(1), choose)
    seen = np.concatenate(values)
    return float(seen.min()), float(seen.max())
