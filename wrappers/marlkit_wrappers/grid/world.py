"""What the grid worlds share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit import (
    AgentSpec,
    Count,
    EnvPlugin,
    Frame,
    MarlkitError,
    Part,
    PettingZooFace,
    TeamEnv,
    TeamSpec,
    call_with_options,
    checked,
    unknown_name,
)

Worlds = NDArray[Any]
"""One record a copy. It holds all that changes, so a snapshot is a copy of the record."""
Indices = NDArray[np.int64]
Floats = NDArray[np.float32]
Rewards = NDArray[np.float64]
Flags = NDArray[np.bool_]

MOVES = np.array([[1, 0], [0, -1], [-1, 0], [0, 1], [0, 0]])
"""Down, left, up, right and stay, in rows and columns."""


def coordinates(count: int, divisor: int) -> Floats:
    """How each row or column reads in an observation: ma-gym rounds to two places."""
    return np.array([round(index / divisor, 2) for index in range(count)], np.float32)


class GridWorld(TeamEnv):
    """A subclass gives the rules. This adds the time limit, the clock and the full view."""

    record: np.dtype[Any]
    """From `world_record`."""

    def __init__(
        self,
        *,
        agents: int,
        features: int,
        actions: int,
        state_size: int,
        max_steps: int,
        full_observable: bool,
        clock: bool = False,
    ) -> None:
        self._limit: int = checked("max_steps", max_steps, Count)
        self._full = checked("full_observable", full_observable, bool)
        self._clock = checked("clock", clock, bool)
        self._own = features + self._clock
        parts = (Part((self._own * agents if self._full else self._own,)),)
        team = tuple(AgentSpec(f"agent_{slot}", parts, actions) for slot in range(agents))
        self.spec = TeamSpec(team, state_size, self._limit)
        self.worlds: Worlds = np.zeros(0, self.record)

    @abstractmethod
    def begin(self, seeds: Indices) -> None:
        """Set up the zeroed `worlds`."""

    @abstractmethod
    def advance(self, copies: Indices, actions: Indices, rewards: Rewards, ended: Flags) -> None:
        """Play `actions [B,N]`, and fill `rewards [B,N]` and `ended [B]`."""

    @abstractmethod
    def observe(self, copies: Indices, features: Floats, masks: Flags, states: Floats) -> None:
        """Fill the zeroed arrays. Each agent's own view goes first in its row of `features`."""

    def reset(self, seeds: Indices) -> Frame:
        self.worlds = np.zeros(len(seeds), self.record)
        self.begin(seeds)
        return self._show(Frame.blank(self.spec, len(seeds)), np.arange(len(seeds)))

    def step(self, actions: Indices, copies: Indices) -> Frame:
        # Kernels do not check their indices.
        if actions.shape != (len(copies), self.spec.size) or actions.max() >= self.spec.actions:
            raise MarlkitError(f"Actions must be [copies, agents], and below {self.spec.actions}.")
        self.worlds["step"][copies] += 1
        frame = Frame.blank(self.spec, len(copies))
        self.advance(copies, np.maximum(actions, 0), frame.rewards, frame.terminated)
        return self._show(frame, copies)

    def snapshot(self, copies: Indices) -> Worlds:
        return self.worlds[copies]

    def restore(self, snapshots: Worlds) -> Frame:
        if getattr(snapshots, "dtype", None) != self.record:
            raise MarlkitError("This snapshot is of another environment.")
        self.worlds = snapshots.copy()
        frame = Frame.blank(self.spec, len(snapshots))
        frame.terminated[:] = snapshots["ended"]
        return self._show(frame, np.arange(len(snapshots)))

    def _show(self, frame: Frame, copies: Indices) -> Frame:
        self.observe(copies, frame.features, frame.masks, frame.states)
        self.worlds["ended"][copies] = frame.terminated
        steps = self.worlds["step"][copies]
        frame.truncated[:] = (steps >= self._limit) & ~frame.terminated
        if self._clock:
            frame.features[:, :, self._own - 1] = steps[:, None] / self._limit
        if self._full:
            frame.features[:] = frame.features[:, :, : self._own].reshape(len(copies), 1, -1)
        return frame


def team_floor(shares: Iterable[float]) -> float:
    """The sum of each agent's least share, less what adding in another order could lose."""
    least = np.fromiter(shares, float)
    return float(least.sum() - 1e-14 * np.abs(least).sum())


def world_record(*fields: tuple[Any, ...]) -> np.dtype[Any]:
    """The layout of a world with these fields, and the two that `GridWorld` keeps."""
    return np.dtype([("step", "i8"), *fields, ("ended", "?")], align=True)


def grid_plugin(
    game: Callable[..., GridWorld],
    versions: Mapping[str, dict[str, Any]],
    suggested: Mapping[str, dict[str, Any]],
) -> EnvPlugin:
    """A plugin for the named `versions` of a game, each a set of constructor arguments.

    Options are `suggested` by the name without its version.
    """

    def make(name: str, render_mode: str | None = None, **options: Any) -> PettingZooFace:
        if name not in versions:
            raise unknown_name("environment", name, versions)
        build = partial(call_with_options, game, versions[name] | options)
        return PettingZooFace(build, name, bounds=(0, 1), render_mode=render_mode)

    options = {name: suggested.get(name.partition("-")[0], {}) for name in versions}
    return EnvPlugin(make, tuple(versions), options)


VIEWS: dict[str, dict[str, Any]] = {
    "v0": {},
    "v1": {"full_observable": True},
    "v2": {"clock": True},
    "v3": {"full_observable": True, "clock": True},
}
