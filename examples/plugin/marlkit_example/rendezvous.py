"""Two agents in a corridor, who see each other's place, must meet in one cell."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marlkit

STEP_COST, PRIZE = 0.1, 1.0


class Rendezvous(ParallelEnv[str, Any, Any]):
    """Actions 0, 1 and 2 go left, stay and go right. The masks forbid walking into a wall."""

    def __init__(self, cells: int = 7, max_steps: int = 10) -> None:
        self.cells = marlkit.checked("cells", cells, marlkit.Count)
        if not 2 <= self.cells <= 1000:
            raise marlkit.MarlkitError(f"cells={cells} must be from 2 to 1000.")
        self.metadata = {
            "name": "Rendezvous-v0",
            "horizon": marlkit.checked("max_steps", max_steps, marlkit.Count),
            "shared_reward": True,
            "least_reward": -STEP_COST,
        }
        self.possible_agents, self.agents = ["left", "right"], []
        self._seen = spaces.Dict(
            observation=spaces.Box(0, 1, (2 * self.cells,)), action_mask=spaces.MultiBinary(3)
        )
        self._moves = spaces.Discrete(3)
        self.rng = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self._seen

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._moves

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        self.places = np.sort(self.rng.choice(self.cells, 2, replace=False))
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> Any:
        moves = [actions[agent] - 1 for agent in self.agents]
        self.places = (self.places + moves).clip(0, self.cells - 1)
        self.steps += 1
        have_met = bool(self.places[0] == self.places[1])
        is_late = not have_met and self.steps == self.metadata["horizon"]
        team, self.agents = self.agents, [] if have_met or is_late else self.agents
        return (
            self._observations(),
            dict.fromkeys(team, PRIZE if have_met else -STEP_COST),
            dict.fromkeys(team, have_met),
            dict.fromkeys(team, is_late),
            {agent: {} for agent in team},
        )

    def _observations(self) -> dict[str, Any]:
        places = np.equal.outer(self.places, range(self.cells)).astype(np.float32)
        return {
            agent: {
                "observation": places.flatten(),
                "action_mask": np.array([place > 0, True, place < self.cells - 1], np.int8),
            }
            for agent, place in zip(self.possible_agents, self.places, strict=True)
        }


def make(name: str, **options: Any) -> Any:
    if name not in plugin.names:
        raise marlkit.unknown_name("environment", name, plugin.names)
    return marlkit.call_with_options(Rendezvous, options)


plugin = marlkit.EnvPlugin(
    make, ["Rendezvous-v0"], suggested={"Rendezvous-v0": {"steps": 10_000, "gamma": 0.9}}
)
