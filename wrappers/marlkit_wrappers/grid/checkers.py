"""Checkers: agent 0 should eat the apples, and agent 1 the lemons that are in its way."""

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

ROWS, COLUMNS, AGENTS = 3, 8, 2
# A cell's content is also its channel in an observation. The fifth channel is never set.
EMPTY, LEMON, APPLE, FIRST_AGENT, CHANNELS = -1, 0, 1, 2, 5
APPETITE = np.array([10.0, 1.0])
START = np.array([[0, 6], [2, 6]])
ROW_READS, COLUMN_READS = coordinates(ROWS, ROWS), coordinates(COLUMNS, COLUMNS - 1)

BOARD = np.where(np.indices((ROWS, COLUMNS)).sum(0) % 2, LEMON, APPLE)
BOARD[:, -2:] = EMPTY
BOARD[tuple(START.T)] = FIRST_AGENT + np.arange(AGENTS)


class Checkers(GridWorld):
    record = world_record(
        ("cells", "i1", (ROWS, COLUMNS)), ("places", "i1", (AGENTS, 2)), ("apples", "i1")
    )

    def __init__(
        self,
        full_observable: bool = False,
        clock: bool = False,
        step_cost: float = -0.01,
        max_steps: int = 100,
    ) -> None:
        super().__init__(
            agents=AGENTS,
            features=2 + 9 * CHANNELS,
            actions=len(MOVES),
            state_size=ROWS * COLUMNS * (FIRST_AGENT + AGENTS),
            max_steps=max_steps,
            full_observable=full_observable,
            clock=clock,
        )
        self._step_cost = checked("step_cost", step_cost, Finite)
        self.least_reward = team_floor(self._step_cost - APPETITE)

    def begin(self, seeds: Indices) -> None:
        self.worlds["cells"], self.worlds["places"] = BOARD, START
        self.worlds["apples"] = (BOARD == APPLE).sum()

    def advance(self, copies: Indices, actions: Indices, rewards: Rewards, ended: Flags) -> None:
        _advance(self.worlds, copies, actions, self._step_cost, rewards, ended)

    def observe(self, copies: Indices, features: Floats, masks: Flags, states: Floats) -> None:
        masks[:] = True
        _observe(self.worlds, copies, features, states)

    def render(self, copy: int) -> NDArray[np.uint8]:
        canvas = Canvas(np.zeros((ROWS, COLUMNS), np.bool_))
        for (row, column), content in np.ndenumerate(self.worlds["cells"][copy]):
            if content >= FIRST_AGENT:
                canvas.agent(row, column, content - FIRST_AGENT)
            elif content != EMPTY:
                canvas.item(row, column, "#43a047" if content == APPLE else "#fdd835")
        return canvas.pixels()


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
        world = worlds[copy]
        cells, places = world.cells, world.places
        for agent in range(AGENTS):
            rewards[index, agent] = step_cost
            row = places[agent, 0] + MOVES[actions[index, agent], 0]
            column = places[agent, 1] + MOVES[actions[index, agent], 1]
            if not (0 <= row < ROWS and 0 <= column < COLUMNS) or cells[row, column] >= FIRST_AGENT:
                continue
            if cells[row, column] == APPLE:
                rewards[index, agent] += APPETITE[agent]
                world.apples -= 1
            elif cells[row, column] == LEMON:
                rewards[index, agent] -= APPETITE[agent]
            cells[places[agent, 0], places[agent, 1]] = EMPTY
            cells[row, column] = FIRST_AGENT + agent
            places[agent, 0], places[agent, 1] = row, column
        ended[index] = world.apples == 0


@numba.njit(cache=True)
def _observe(worlds: Worlds, copies: Indices, features: Floats, states: Floats) -> None:
    """An agent sees its place and the 3×3 cells around it. The state is the whole board."""
    for index, copy in enumerate(copies):
        cells, places = worlds[copy].cells, worlds[copy].places
        for agent in range(AGENTS):
            features[index, agent, 0] = ROW_READS[places[agent, 0]]
            features[index, agent, 1] = COLUMN_READS[places[agent, 1]]
            for near in range(9):
                row, column = places[agent, 0] + near // 3 - 1, places[agent, 1] + near % 3 - 1
                if 0 <= row < ROWS and 0 <= column < COLUMNS and cells[row, column] != EMPTY:
                    features[index, agent, 2 + near * CHANNELS + cells[row, column]] = 1
        for row in range(ROWS):
            for column in range(COLUMNS):
                if cells[row, column] != EMPTY:
                    states[index, (cells[row, column] * ROWS + row) * COLUMNS + column] = 1


# With the usual options, agent 0 settles for eating the lemons itself.
_VALUE_LEARNING = {
    **{"steps": 800_000, "gamma": 0.9, "td_lambda": 0, "replay_ratio": 4},
    **{"net": "mlp", "shared": False},
}
plugin = grid_plugin(
    Checkers,
    {f"Checkers-{version}": view for version, view in VIEWS.items()},
    {"Checkers": dict.fromkeys(("vdn", "qmix"), _VALUE_LEARNING)},
)
