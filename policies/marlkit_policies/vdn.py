"""VDN (Sunehag et al., 2018): the team's value is the sum of the agents' values."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from marlkit import Count, Fraction, ReplayConfig, epsilon_greedy_actions, option
from marlkit_policies.q_learning import QLearning, TargetConfig, ValuePolicy


@dataclass(frozen=True, kw_only=True)
class QLearningConfig(TargetConfig, ReplayConfig):
    steps: Count = 200_000
    epsilon_start: Fraction = option(1.0, "Chance of a random action at the start")
    epsilon_end: Fraction = option(0.05, "Chance of a random action at the end")
    exploration: Fraction = option(0.5, "Share of the steps over which that chance falls")


class VDN(QLearning):
    Policy: ClassVar[type[ValuePolicy]] = ValuePolicy
    Config = QLearningConfig
    finetune_options = MappingProxyType({"steps": 100_000, "lr": 3e-4, "epsilon_start": 0.1})
    config: QLearningConfig

    def explore(
        self,
        scores: NDArray[np.floating],
        masks: NDArray[np.bool_],
        rng: np.random.Generator,
    ) -> NDArray[np.int64]:
        config = self.config
        ends = config.epsilon_start, config.epsilon_end
        epsilon = float(np.interp(self.progress, (0, config.exploration), ends))
        return epsilon_greedy_actions(scores, masks, rng, epsilon)
