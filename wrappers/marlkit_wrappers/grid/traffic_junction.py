"""TrafficJunction: cars on set routes choose gas or brake, to cross quickly without colliding."""

from typing import Any, Literal

import numba
import numpy as np
from numpy.typing import NDArray

from marlkit import Finite, Fraction, checked
from marlkit_wrappers.grid.drawing import Canvas
from marlkit_wrappers.grid.world import (
    VIEWS,
    Flags,
    Floats,
    GridWorld,
    Indices,
    Rewards,
    Worlds,
    grid_plugin,
    team_floor,
    world_record,
)
from marlkit_wrappers.randomness import chance

SIDE, GATES, ROUTES = 14, 4, 3
GAS, BRAKE = 0, 1
WAITING, DRIVING, GONE = 0, 1, 2
NOBODY = -1
WEST, SOUTH, EAST, NORTH = range(GATES)
STRAIGHT, RIGHT, LEFT = range(ROUTES)


def _paths() -> tuple[Indices, Indices]:
    """The cells `[gate,route,progress,2]` of every path, and each route's last progress."""
    approach = [(7, column) for column in range(8)]
    from_west = [
        [(7, column) for column in range(SIDE)],
        approach[:7] + [(row, 6) for row in range(8, SIDE)],
        approach + [(row, 7) for row in range(6, -1, -1)],
    ]
    paths = np.zeros((GATES, ROUTES, SIDE + 1, 2), np.int64)
    for route, cells in enumerate(from_west):
        for gate in range(GATES):
            paths[gate, route, : len(cells)] = cells
            cells = [(SIDE - 1 - column, row) for row, column in cells]
    return paths, np.array([len(cells) - 1 for cells in from_west])


PATHS, ENDS = _paths()


class TrafficJunction(GridWorld):
    def __init__(
        self,
        n_max: int,
        full_observable: bool = False,
        arrive_prob: float = 0.5,
        collision_reward: float = -10.0,
        step_cost: float = -0.01,
        max_steps: int = 100,
    ) -> None:
        cars = checked("n_max", n_max, Literal[1, 2, 3, 4, 5, 6, 7, 8, 9, 10])
        self.record = world_record(
            ("generator", "u8"),
            ("ages", "i8", (cars,)),
            ("cells", "i1", (SIDE, SIDE)),
            ("places", "i1", (cars, 2)),
            *((field, "i1", (cars,)) for field in ("stages", "gates", "routes", "progress")),
            ("entered", "i1"),
        )
        super().__init__(
            agents=cars,
            features=9 * (cars + 2 + ROUTES),
            actions=2,
            state_size=cars * (3 + GATES + ROUTES),
            max_steps=max_steps,
            full_observable=full_observable,
        )
        self._rules = (
            checked("arrive_prob", arrive_prob, Fraction),
            checked("collision_reward", collision_reward, Finite),
            checked("step_cost", step_cost, Finite),
        )
        _, collision, cost = self._rules
        self.least_reward = team_floor([min(collision, 0) + min(cost, 0) * self._limit] * cars)

    def begin(self, seeds: Indices) -> None:
        self.worlds["generator"] = seeds
        self.worlds["cells"] = NOBODY
        # As in ma-gym, waiting cars stand in the corner, where they see the last car.
        self.worlds["routes"] = RIGHT
        if self.spec.size > GATES:
            self.worlds["cells"][:, 0, 0] = self.spec.size - 1
        _begin(self.worlds)

    def advance(self, copies: Indices, actions: Indices, rewards: Rewards, ended: Flags) -> None:
        _advance(self.worlds, copies, actions, self._rules, rewards, ended)

    def observe(self, copies: Indices, features: Floats, masks: Flags, states: Floats) -> None:
        _observe(self.worlds, copies, features, masks, states)

    def render(self, copy: int) -> NDArray[np.uint8]:
        off_road = np.ones((SIDE, SIDE), np.bool_)
        off_road[6:8] = off_road[:, 6:8] = False
        canvas, world = Canvas(off_road, cell=28), self.worlds[copy]
        for car, (row, column) in enumerate(world["places"]):
            if world["stages"][car] == DRIVING:
                canvas.agent(row, column, car)
        return canvas.pixels()


@numba.njit(cache=True)
def _place(world: Any, car: int) -> None:
    path = PATHS[world.gates[car], world.routes[car]]
    row, column = path[world.progress[car], 0], path[world.progress[car], 1]
    world.places[car, 0], world.places[car, 1] = row, column
    world.cells[row, column] = car


@numba.njit(cache=True)
def _admit(world: Any, gate: int) -> None:
    car = world.entered
    world.entered += 1
    world.stages[car], world.gates[car] = DRIVING, gate
    world.routes[car] = int(chance(world) * ROUTES)
    _place(world, car)


@numba.njit(cache=True)
def _begin(worlds: Worlds) -> None:
    for world in worlds:
        gates = [WEST, SOUTH, NORTH, EAST]
        for last in range(GATES - 1, 0, -1):
            other = int(chance(world) * (last + 1))
            gates[last], gates[other] = gates[other], gates[last]
        for car in range(min(len(world.stages), GATES)):
            _admit(world, gates[car])


@numba.njit(cache=True)
def _drive(world: Any, car: int) -> bool:
    """Move a car on by one cell. If another car is there it stays put, and that is a collision."""
    ahead = PATHS[world.gates[car], world.routes[car], world.progress[car] + 1]
    if world.cells[ahead[0], ahead[1]] != NOBODY:
        return True
    world.cells[world.places[car, 0], world.places[car, 1]] = NOBODY
    world.progress[car] += 1
    _place(world, car)
    if world.progress[car] == ENDS[world.routes[car]]:
        world.stages[car], world.cells[ahead[0], ahead[1]] = GONE, NOBODY
    return False


@numba.njit(cache=True)
def _advance(
    worlds: Worlds,
    copies: Indices,
    actions: Indices,
    rules: tuple[float, float, float],
    rewards: Rewards,
    ended: Flags,
) -> None:
    arrive_prob, collision_reward, step_cost = rules
    free = np.empty(GATES, np.int64)
    for index, copy in enumerate(copies):
        world = worlds[copy]
        ended[index] = True
        for car in range(len(world.stages)):
            if world.stages[car] == DRIVING:
                world.ages[car] += 1
                if actions[index, car] == GAS and _drive(world, car):
                    rewards[index, car] = collision_reward
                rewards[index, car] += step_cost * world.ages[car]
            ended[index] &= world.stages[car] == GONE
        if chance(world) < arrive_prob and world.entered < len(world.stages):
            count = 0
            for gate in range(GATES):
                if world.cells[PATHS[gate, 0, 0, 0], PATHS[gate, 0, 0, 1]] == NOBODY:
                    free[count] = gate
                    count += 1
            if count:
                _admit(world, free[int(chance(world) * count)])


@numba.njit(cache=True)
def _observe(
    worlds: Worlds, copies: Indices, features: Floats, masks: Flags, states: Floats
) -> None:
    """A car sees the id, place and route of the cars in the 3×3 cells around it."""
    cars = masks.shape[1]
    for index, copy in enumerate(copies):
        world = worlds[copy]
        for car in range(cars):
            masks[index, car, GAS] = world.stages[car] == DRIVING
            masks[index, car, BRAKE] = world.stages[car] != GONE
            for near in range(9):
                row = world.places[car, 0] + near // 3 - 1
                column = world.places[car, 1] + near % 3 - 1
                if 0 <= row < SIDE and 0 <= column < SIDE and world.cells[row, column] != NOBODY:
                    other, first = world.cells[row, column], near * (cars + 2 + ROUTES)
                    features[index, car, first + other] = 1
                    features[index, car, first + cars] = world.places[other, 0] / (SIDE - 1)
                    features[index, car, first + cars + 1] = world.places[other, 1] / (SIDE - 1)
                    features[index, car, first + cars + 2 + world.routes[other]] = 1
            first = car * (3 + GATES + ROUTES)
            states[index, first] = world.stages[car] == WAITING
            if world.stages[car] == DRIVING:
                states[index, first + 1] = world.progress[car] / SIDE
                # The cost of a step grows with age; this form keeps it below 1 for any limit.
                states[index, first + 2] = world.ages[car] / (world.ages[car] + SIDE)
                states[index, first + 3 + world.gates[car]] = 1
                states[index, first + 3 + GATES + world.routes[car]] = 1


plugin = grid_plugin(
    TrafficJunction,
    {
        f"TrafficJunction{cars}-{version}": VIEWS[version] | {"n_max": cars}
        for cars in (4, 10)
        for version in ("v0", "v1")
    },
    # With more, cars learn to give way by chance, and then all wait for ever when played greedily.
    {f"TrafficJunction{cars}": {"entropy": 0.005} for cars in (4, 10)},
)
