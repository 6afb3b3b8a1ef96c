"""The least return over all paths of open actions, one step's layer of nodes at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.actions import Actions, Masks
from marlkit.core.env import FIRST_COPY, NO_ACTION, Frame, TeamEnv, check_floor
from marlkit.envs.snapshots import step_restored
from marlkit.smoothing.bounds import Floats
from marlkit.smoothing.gates import Gate, Level
from marlkit.smoothing.stopping import Rows
from marlkit.smoothing.views import View
from marlkit.smoothing.witness import check_returns

NODE_BYTES = 600
"""What Python adds to each node."""


class OutOfTimeError(Exception):
    """Raised inside a scan, which then returns what it has proved."""


@dataclass(frozen=True)
class Path:
    earned: float = math.inf
    actions: tuple[tuple[int, ...], ...] = ()
    """[T,N]"""


@dataclass(frozen=True)
class Scan:
    worst: Path
    """Of the paths that were followed to their end."""
    unexplored: float
    """No other path earns less. It is −∞ if some are left and rewards have no declared floor."""

    @property
    def bound(self) -> float:
        return min(self.worst.earned, self.unexplored)

    @property
    def finished(self) -> bool:
        return self.unexplored >= self.worst.earned


@dataclass(frozen=True)
class Layer:
    """The distinct nodes after some number of steps, from the least earned to the most."""

    snapshots: NDArray[Any]
    views: list[View]
    earned: Floats


Links = tuple[Rows, Actions]
"""For each node of a layer, its parent in the layer before and the actions that led from there."""


class Tree:
    def __init__(
        self,
        team: TeamEnv,
        start: Frame,
        gate: Gate,
        horizon: int,
        least_reward: float | None,
        tick: Callable[[], None],
    ) -> None:
        """`team` has just been reset, which gave `start`. `tick` may raise OutOfTimeError."""
        self._team, self._gate, self._horizon, self._tick = team, gate, horizon, tick
        self._least_reward = least_reward
        first = gate.viewer.first(start)
        self.root = Layer(team.snapshot(FIRST_COPY), [first], np.zeros(1))
        self.nodes = 0
        """How many have been expanded, over all scans."""
        self.outlived_horizon = False
        self._snapshot_bytes = len(team.snapshot_keys(self.root.snapshots)[0])

    @property
    def edge_bytes(self) -> int:
        """The most that one unit of a scan's width takes."""
        viewer, spec = self._gate.viewer, self._team.spec
        view = viewer.record.itemsize + NODE_BYTES
        each_step = 8 * (1 + spec.size) + viewer.remembers * view
        margins = 64 * spec.size * spec.actions
        return 4 * (self._snapshot_bytes + view) + margins + self._horizon * each_step

    def scan(self, level: Level, width: int, worst: Path, *, to_the_end: bool) -> Scan:
        """Follow at most `width` edges from each layer. `worst` is a known open path.

        It stops once the edges left out have settled the bound, unless a witness is wanted.
        """
        layer, unexplored = self.root, math.inf
        links: list[Links] = []
        for step in range(self._horizon):
            floors = layer.earned + self._least_from(step)
            # The others cannot end below the worst path.
            hopeful = int(np.searchsorted(floors, worst.earned))
            if not hopeful or (floors[0] >= unexplored and not to_the_end):
                break
            try:
                parents, actions, done = self._edges(layer.views[:hopeful], step, level, width)
                layer, link, last = self._follow(layer, step, parents, actions)
            except OutOfTimeError:
                return Scan(worst, min(unexplored, float(floors[0])))
            if done < hopeful:
                unexplored = min(unexplored, float(floors[done]))
            if last is not None and last[0] < worst.earned:
                worst = Path(last[0], _trace(links, parents[last[1]], actions[last[1]]))
            links.append(link)
        return Scan(worst, unexplored)

    def _least_from(self, step: int) -> float:
        """What is still to come, at the least. The episode may end, so it is never above 0."""
        if self._least_reward is None:
            return -math.inf
        return (self._horizon - step) * min(0.0, self._least_reward)

    def _edges(
        self, views: list[View], step: int, level: Level, width: int
    ) -> tuple[Rows, Actions, int]:
        """The first `width` open edges' nodes and actions, and how many nodes they exhaust."""
        parents, actions, done = [], [], 0
        # Few nodes at first, since their edges may fill the width, and sampling is the cost.
        while done < len(views) and width > 0:
            some = views[done : 2 * done + 16]
            rows, joint, exhausted = joint_actions(self._gate.open(some, step, level), width)
            parents.append(done + rows)
            actions.append(joint)
            done, width = done + exhausted, width - len(rows)
            self.nodes += len(some)
        return np.concatenate(parents), np.concatenate(actions), done

    def _follow(
        self, layer: Layer, step: int, parents: Rows, actions: Actions
    ) -> tuple[Layer, Links, tuple[float, int] | None]:
        """The next layer, and the return and edge of the worst path that ends here, if any."""
        team, earned = self._team, layer.earned[parents]
        going_on, snapshots, views = np.zeros(len(parents), np.bool_), [], []
        for edges in _batches(len(parents), team.max_copies):
            self._tick()
            team.restore(layer.snapshots[parents[edges]])
            frame = step_restored(team, actions[edges])
            rewards = frame.rewards.sum(-1)
            earned[edges] += rewards
            check_returns(frame, earned[edges], step + 1)
            check_floor(rewards.min(), self._least_reward, step + 1)
            running = np.flatnonzero(~(frame.terminated | frame.truncated))
            if step + 1 == self._horizon:
                self.outlived_horizon |= bool(len(running))
            elif len(running):
                going_on[edges[running]] = True
                snapshots.append(team.snapshot(running))
                before = [layer.views[parent] for parent in parents[edges[running]]]
                views += self._gate.viewer.after(
                    before, step + 1, actions[edges[running]], frame.select(running)
                )
        ends = np.where(going_on, np.inf, earned)
        last = None if going_on.all() else (float(ends.min()), int(ends.argmin()))
        edges, joined = np.flatnonzero(going_on), np.concatenate(snapshots or [layer.snapshots[:0]])
        kept = self._merge(joined, views, earned[edges])
        merged = Layer(joined[kept], [views[node] for node in kept], earned[edges[kept]])
        return merged, (parents[edges[kept]], actions[edges[kept]]), last

    def _merge(self, snapshots: NDArray[Any], views: list[View], earned: Floats) -> Rows:
        """Of nodes with the same future, the one that has earned least; in order of that."""
        states = self._team.snapshot_keys(snapshots)
        self._snapshot_bytes = max([self._snapshot_bytes, *map(len, states)])
        kept: dict[tuple[bytes, bytes], int] = {}
        for node in np.argsort(earned, kind="stable").tolist():
            kept.setdefault((states[node], views[node].key), node)
        return np.array(list(kept.values()), np.int64)


def joint_actions(is_open: Masks, limit: int) -> tuple[Rows, Actions, int]:
    """The first `limit` combinations of open actions `[B,N,A]`, without listing the others.

    It gives each one's node and actions, and how many nodes have all of theirs among them.
    """
    choices = np.maximum(is_open.sum(-1), 1)
    # In floats, since a large team has more joint actions than an integer holds.
    with np.errstate(over="ignore"):
        sizes = np.minimum(choices.prod(-1, dtype=np.float64), limit + 1).astype(np.int64)
    ends = sizes.cumsum()
    edges = np.arange(min(limit, ends[-1]))
    nodes = np.searchsorted(ends, edges, side="right")
    number = edges - (ends - sizes)[nodes]
    listed = np.where(
        is_open.any(-1, keepdims=True), np.argsort(~is_open, kind="stable"), NO_ACTION
    )
    actions = np.empty((len(edges), is_open.shape[1]), np.int64)
    for agent in range(is_open.shape[1]):
        number, choice = np.divmod(number, choices[nodes, agent])
        actions[:, agent] = listed[nodes, agent, choice]
    return nodes, actions, int((ends <= limit).sum())


def _batches(count: int, size: int) -> Iterator[Rows]:
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def _trace(links: list[Links], node: int, last: Actions) -> tuple[tuple[int, ...], ...]:
    path = [last]
    for parents, actions in reversed(links):
        path.append(actions[node])
        node = parents[node]
    return tuple(tuple(actions.tolist()) for actions in reversed(path))
