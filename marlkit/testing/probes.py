"""Tiny PettingZoo environments that each need one skill, and whose best return is known."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray
from pettingzoo import ParallelEnv


def masked_space(features: int, actions: int) -> spaces.Dict:
    return spaces.Dict(
        observation=spaces.Box(0, 1, (features,)), action_mask=spaces.MultiBinary(actions)
    )


class Probe(ParallelEnv[str, Any, Any]):
    """Two agents with a shared reward. An illegal action raises."""

    best_return = 1.0
    features = 2
    actions = 2

    def __init__(self) -> None:
        self.metadata = {"name": type(self).__name__, "shared_reward": True}
        self.possible_agents, self.agents = ["a", "b"], []
        seen = masked_space(self.features, self.actions)
        self.observation_spaces = dict.fromkeys(self.possible_agents, seen)
        self.action_spaces = {
            agent: spaces.Discrete(self.actions) for agent in self.possible_agents
        }
        self.rng = np.random.default_rng()

    def see(self, agent: str) -> ArrayLike:
        return np.zeros(self.features)

    def legal(self, agent: str) -> ArrayLike:
        return np.ones(self.actions)

    def play(self, actions: Mapping[str, int]) -> tuple[float, list[str]]:
        """The team's reward for step number `self.steps`, and the agents that terminate."""
        raise NotImplementedError

    def timed_out(self) -> bool:
        return False

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        self.cue = int(self.rng.integers(self.actions))
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions: Mapping[str, int]) -> Any:
        for agent in self.agents:
            mask = np.asarray(self.legal(agent))
            if mask.any() and actions[agent] not in mask.nonzero()[0].tolist():
                raise AssertionError(f"Agent {agent!r} played the illegal action {actions[agent]}.")
        self.steps += 1
        reward, leaving = self.play(actions)
        before, observations = self.agents, self._observations()
        terminations = {agent: agent in leaving for agent in before}
        truncations = {agent: self.timed_out() and agent not in leaving for agent in before}
        self.agents = [a for a in before if not (terminations[a] or truncations[a])]
        infos: dict[str, Any] = {agent: {} for agent in before}
        return observations, dict.fromkeys(before, reward), terminations, truncations, infos

    def _observations(self) -> dict[str, dict[str, NDArray[Any]]]:
        return {
            agent: {
                "observation": np.asarray(self.see(agent), np.float32),
                "action_mask": np.asarray(self.legal(agent), np.int8),
            }
            for agent in self.agents
        }


class MaskProbe(Probe):
    """Actions 2 and 3 pay. One of them is illegal, and only the mask tells which."""

    actions = 4

    def legal(self, agent: str) -> ArrayLike:
        return [1, 1, self.cue % 2, 1 - self.cue % 2]

    def play(self, actions: Mapping[str, int]) -> tuple[float, list[str]]:
        return sum(actions[agent] >= 2 for agent in self.agents) / 2, self.agents


class MemoryProbe(Probe):
    """A cue shows at the first step, and must be named at the third. Guessing earns 0.5."""

    def see(self, agent: str) -> ArrayLike:
        return [self.steps == 0 and self.cue == entry for entry in range(2)]

    def legal(self, agent: str) -> ArrayLike:
        # No choice before the end, so the previous action cannot carry the cue.
        return [1, self.steps >= 2]

    def play(self, actions: Mapping[str, int]) -> tuple[float, list[str]]:
        if self.steps < 3:
            return 0.0, []
        return sum(actions[agent] == self.cue for agent in self.agents) / 2, self.agents


class TimeoutProbe(Probe):
    """Agent a may go on for 1 a step, or stop for 4. Time runs out after two steps, unseen.

    With γ = 0.9 going on is worth 10, so a learner that bootstraps from time-outs goes on, and
    earns 2. One that takes them for terminations stops, and earns at least 4.
    """

    best_return = 2.0

    def legal(self, agent: str) -> ArrayLike:
        return [1, agent == "a"]

    def play(self, actions: Mapping[str, int]) -> tuple[float, list[str]]:
        return (4.0, self.agents) if actions["a"] else (1.0, [])

    def timed_out(self) -> bool:
        return self.steps == 2


class DeathProbe(Probe):
    """Agent a leaves after one step. If it named the cue, b is paid 1 two steps later.

    If not, it earns 0.25 at once: all that a learner sees if it cuts credit off at a death.
    """

    features = 4

    def see(self, agent: str) -> ArrayLike:
        if self.steps == 0:
            return np.equal(range(4), self.cue)
        return [0, 0, self.named, self.steps / 3]

    def play(self, actions: Mapping[str, int]) -> tuple[float, list[str]]:
        if self.steps == 1:
            self.named = actions["a"] == self.cue
            return 0.0 if self.named else 0.25, ["a"]
        return (float(self.named), ["b"]) if self.steps == 3 else (0.0, [])


class CoordinationProbe(Probe):
    """Both agents see the same. They earn 1 only if a names the cue and b the action after it."""

    features = actions = 3

    def see(self, agent: str) -> ArrayLike:
        return np.equal(range(3), self.cue)

    def play(self, actions: Mapping[str, int]) -> tuple[float, list[str]]:
        return float((actions["a"], actions["b"]) == (self.cue, (self.cue + 1) % 3)), self.agents


class PayoffProbe(Probe):
    """One step, whose payoff rises with each agent's action but is no sum of two parts."""

    best_return = 8.0
    payoff = ((0.0, 1.0), (1.0, 8.0))

    def play(self, actions: Mapping[str, int]) -> tuple[float, list[str]]:
        return self.payoff[actions["a"]][actions["b"]], self.agents
