"""Switch: agents must take turns in a corridor to reach their goals on its far side."""

from typing import Literal

import numba
import numpy as np
from numpy.typing import NDArray

from marlkit import Finite, checked
from marlkit_wrappers.grid.drawing import Canvas
from marlkit_wrappers.grid.world import (
    MOVES,
    VIEWS,
    Flags,
    Floats,
    GridWorld,
    Indices,
    Rewards,
    Worlds,
    coordinates,
    grid_plugin,
    team_floor,
    world_record,
)

WALLS = np.array([[cell == "#" for cell in row] for row in ("..###..", ".......", "..###..")])
ROWS, COLUMNS = WALLS.shape
START = np.array([[0, 1], [0, 5], [2, 1], [2, 5]])
GOALS = np.array([[0, 6], [0, 0], [2, 6], [2, 0]])
GOAL_REWARD = 5.0
ROW_READS, COLUMN_READS = coordinates(ROWS, ROWS - 1), coordinates(COLUMNS, COLUMNS - 1)


class Switch(GridWorld):
    def __init__(
        self,
        n_agents: int,
        full_observable: bool = False,
        clock: bool = False,
        step_cost: float = -0.1,
        max_steps: int = 50,
    ) -> None:
        agents = checked("n_agents", n_agents, Literal[2, 3, 4])
        self.record = world_record(("blocked", "i1", WALLS.shape), ("places", "i1", (agents, 2)))
        super().__init__(
            agents=agents,
            features=2,
            actions=len(MOVES),
            state_size=agents * (ROWS + COLUMNS),
            max_steps=max_steps,
            full_observable=full_observable,
            clock=clock,
        )
        self._step_cost = checked("step_cost", step_cost, Finite)
        self.least_reward = team_floor([min(self._step_cost, 0)] * agents)

    def begin(self, seeds: Indices) -> None:
        start = START[: self.spec.size]
        self.worlds["blocked"], self.worlds["places"] = WALLS, start
        self.worlds["blocked"][:, start[:, 0], start[:, 1]] = True

    def advance(self, copies: Indices, actions: Indices, rewards: Rewards, ended: Flags) -> None:
        _advance(self.worlds, copies, actions, self._step_cost, rewards, ended)

    def observe(self, copies: Indices, features: Floats, masks: Flags, states: Floats) -> None:
        _observe(self.worlds, copies, features, masks, states)

    def render(self, copy: int) -> NDArray[np.uint8]:
        canvas = Canvas(WALLS)
        for agent, (row, column) in enumerate(self.worlds["places"][copy]):
            canvas.goal(GOALS[agent, 0], GOALS[agent, 1], agent)
            canvas.agent(row, column, agent)
        return canvas.pixels()


@numba.njit(cache=True, inline="always")
def _arrived(places: Indices, agent: int) -> bool:
    return bool(places[agent, 0] == GOALS[agent, 0] and places[agent, 1] == GOALS[agent, 1])


@numba.njit(cache=True)
def _advance(
    worlds: Worlds,
    copies: Indices,
    actions: Indices,
    step_cost: float,
    rewards: Rewards,
    ended: Flags,
) -> None:
    for index, copy in enumerate(copies):
        blocked, places = worlds[copy].blocked, worlds[copy].places
        ended[index] = True
        for agent in range(len(places)):
            # An agent that has arrived leaves the team, but still blocks its cell.
            if _arrived(places, agent):
                continue
            row = places[agent, 0] + MOVES[actions[index, agent], 0]
            column = places[agent, 1] + MOVES[actions[index, agent], 1]
            if 0 <= row < ROWS and 0 <= column < COLUMNS and not blocked[row, column]:
                blocked[places[agent, 0], places[agent, 1]], blocked[row, column] = False, True
                places[agent, 0], places[agent, 1] = row, column
            rewards[index, agent] = GOAL_REWARD if _arrived(places, agent) else step_cost
            ended[index] &= _arrived(places, agent)


@numba.njit(cache=True)
def _observe(
    worlds: Worlds, copies: Indices, features: Floats, masks: Flags, states: Floats
) -> None:
    """An agent sees its own place. The state is every agent's row and column, one-hot."""
    for index, copy in enumerate(copies):
        places = worlds[copy].places
        for agent in range(len(places)):
            row, column = places[agent, 0], places[agent, 1]
            features[index, agent, 0] = ROW_READS[row]
            features[index, agent, 1] = COLUMN_READS[column]
            for action in range(len(MOVES)):
                masks[index, agent, action] = not _arrived(places, agent)
            states[index, agent * (ROWS + COLUMNS) + row] = 1
            states[index, agent * (ROWS + COLUMNS) + ROWS + column] = 1


plugin = grid_plugin(
    Switch,
    {
        f"Switch{agents}-{version}": view | {"n_agents": agents}
        for agents in (2, 4)
        for version, view in VIEWS.items()
    },
    # With one network for all four, VDN seldom gets every agent home.
    {"Switch4": {"vdn": {"shared": False}}},
)
