"""The environment in which an algorithm is checked, unless another is given."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from marlkit.testing.probes import Probe, masked_space

_SIZES = {"leaves": (2, 2), "stays": (5, 4), "joins": (3, 3)}
"""Each agent's features and actions."""


class ObstacleCourse(Probe):
    """Agents of three sizes under changing masks. One leaves early, and one joins late.

    Episodes differ in length, and either terminate or time out. Naming the cue earns 1.
    """

    best_return = 3.5

    def __init__(self) -> None:
        super().__init__()
        self.metadata["horizon"] = 6
        self.possible_agents = list(_SIZES)
        self.observation_spaces = {agent: masked_space(*sizes) for agent, sizes in _SIZES.items()}
        self.action_spaces = {agent: spaces.Discrete(n) for agent, (_, n) in _SIZES.items()}

    def see(self, agent: str) -> ArrayLike:
        return np.append(self.cue, self.rng.random(_SIZES[agent][0] - 1))

    def legal(self, agent: str) -> ArrayLike:
        actions = np.arange(_SIZES[agent][1])
        is_waiting = agent == "joins" and self.steps < 2
        return np.where(is_waiting, False, actions != self.steps % 4)

    def play(self, actions: Mapping[str, int]) -> tuple[float, list[str]]:
        is_over = self.cue == 0 and self.steps == 4
        leaving = self.agents if is_over else ["leaves"] * (self.steps == 3)
        return float(actions["stays"] == self.cue), leaving

    def timed_out(self) -> bool:
        return self.steps == 6
