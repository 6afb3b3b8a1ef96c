"""The check that an environment's snapshots are exact."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from marlkit.core.env import FIRST_COPY, NO_ACTION, Frame, SnapshotError, TeamEnv, check_floor
from marlkit.core.errors import MarlkitError
from marlkit.core.options import checked
from marlkit.envs.copies import PettingZooCopies
from marlkit.envs.keepers import Copying, Replaying
from marlkit.envs.outside import (
    OutsideState,
    forbid_entropy,
    global_generators,
    own_generators_only,
)

MAX_STEPS = 100
_BATCH = 3


@dataclass(frozen=True)
class _Path:
    """An unbroken run of one copy, with a frame before each action and one at the end."""

    actions: list[NDArray[np.int64]]
    frames: list[Frame]
    snapshots: list[NDArray[Any]]
    """One before each action."""


def offers_snapshots(team: TeamEnv) -> bool:
    return not team.snapshot_obstacle and type(team).snapshot is not TeamEnv.snapshot


def verify_snapshots(team: TeamEnv, seed: int, steps: int | None = None) -> None:
    """Refuse an environment unless its seed and its snapshots give the frames of unbroken runs.

    It plays random paths of at most `steps` steps. Reset `team` afterwards.
    """
    if not offers_snapshots(team):
        raise team.no_snapshots()
    length = max(1, min(steps or MAX_STEPS, MAX_STEPS))
    if isinstance(team, PettingZooCopies):
        try:
            _choose_keeper(team, seed, length)
        except BaseException:
            team.keeper = None
            raise
    else:
        _verify(team, seed, length, rounds=6)


def step_restored(team: TeamEnv, actions: NDArray[np.int64]) -> Frame:
    """Play `actions [B,N]` in the first B copies, and refuse randomness that no snapshot holds."""
    copies = np.arange(len(actions))
    if isinstance(team, PettingZooCopies):
        # Its keeper checks the steps alone, since loading a copy creates generators.
        return team.step(actions, copies)
    with own_generators_only(), forbid_entropy():
        return team.step(actions, copies)


def _choose_keeper(team: PettingZooCopies, seed: int, length: int) -> None:
    env, team.keeper = team.envs[0], None
    asked = getattr(env, "metadata", {}).get("snapshots", True)
    may_copy = asked is True
    if not may_copy:
        checked('metadata["snapshots"]', asked, Literal["replay"])
    team.reset(np.array([seed]))
    outside = OutsideState(env)
    if may_copy:
        # A fault that is not the copy's shows again in the replay.
        with suppress(MarlkitError):
            team.keeper = Copying(team, outside)
            _verify(team, seed, length, rounds=6, generators=lambda: outside.generators(env))
            return
    team.keeper = Replaying(team, outside if may_copy else None)
    _verify(team, seed, length, rounds=1, generators=lambda: outside.generators(env))


def _verify(
    team: TeamEnv, seed: int, length: int, rounds: int, generators: Callable[[], set[bytes]] = set
) -> None:
    rng = np.random.default_rng(0)
    start, global_states, states = team.reset(np.array([seed])), global_generators(), generators()
    first = _explore(team, start, length, rng, stickiness=0.0)
    drawn = generators() - states
    # Held actions lead further from the start, and another seed may leave something behind.
    other = _explore(team, team.reset(np.array([seed ^ 1])), length, rng, stickiness=0.9)

    cause = "The same seed and actions"
    _compare(team.reset(np.array([seed])), start, cause, 0)
    states = generators()
    for step, actions in enumerate(first.actions, 1):
        _compare(team.step(actions, FIRST_COPY), first.frames[step], cause, step)
    # A draw may decide something so rare that no frame has shown it yet.
    if global_generators() != global_states or generators() - states != drawn:
        raise SnapshotError("The environment draws from a generator that reset(seed) does not set")

    _compare_keys(team, [first, other])
    # Restoring at every step finds a field that is lost anywhere along the path.
    for path in (first, other):
        _resume(team, [(path, 0)], length, stepwise=True)
    places = [(path, step) for path in (first, other) for step in range(len(path.actions))]
    for number in range(rounds):
        picks = [places[index] for index in rng.integers(len(places), size=_BATCH)]
        _resume(team, [picks[0], *picks][: team.max_copies], 2, stepwise=number % 2 == 1)
        _resume(team, picks[:1], length if number < 2 else 2, stepwise=False)


def _explore(
    team: TeamEnv, start: Frame, length: int, rng: np.random.Generator, stickiness: float
) -> _Path:
    path, frame = _Path([], [start], []), start
    tastes = rng.random(frame.masks.shape)
    with own_generators_only():
        while len(path.actions) < length and not (frame.terminated[0] or frame.truncated[0]):
            keeps = rng.random((1, team.spec.size, 1)) < stickiness
            tastes = np.where(keeps, tastes, rng.random(tastes.shape))
            actions = _choose_legal_actions(tastes, frame)
            path.snapshots.append(team.snapshot(FIRST_COPY))
            with forbid_entropy():
                frame = team.step(actions, FIRST_COPY)
            path.actions.append(actions)
            path.frames.append(frame)
            check_floor(frame.rewards.sum(), team.least_reward, len(path.actions))
    return path


def play_random_steps(team: TeamEnv, seed: int, length: int, rng: np.random.Generator) -> None:
    """Reset the first copy with `seed`, and play at most `length` steps of random legal actions."""
    frame = team.reset(np.array([seed]))
    for _ in range(length):
        if frame.terminated[0] or frame.truncated[0]:
            return
        frame = team.step(_choose_legal_actions(rng.random(frame.masks.shape), frame), FIRST_COPY)


def _choose_legal_actions(preferences: NDArray[np.float64], frame: Frame) -> NDArray[np.int64]:
    """`preferences [B,N,A]` are in [0, 1)."""
    return np.where(frame.masks.any(-1), (preferences + frame.masks).argmax(-1), NO_ACTION)


def _resume(team: TeamEnv, picks: Sequence[tuple[_Path, int]], length: int, stepwise: bool) -> None:
    """Restore the picked steps side by side, and follow their paths for up to `length` more."""
    cause = "A restored snapshot"
    frame = team.restore(np.concatenate([path.snapshots[step] for path, step in picks]))
    for row, (path, step) in enumerate(picks):
        _compare(frame.select(np.array([row])), path.frames[step], cause, step, skip="rewards")
    running = dict(enumerate(picks))
    for _ in range(length):
        # Backwards, so that a copy's number is not its row.
        copies = np.array(sorted(running, reverse=True), np.int64)
        picks = [running[copy] for copy in copies]
        frame = team.step(np.concatenate([path.actions[step] for path, step in picks]), copies)
        running = {}
        for row, (path, step) in enumerate(picks):
            _compare(frame.select(np.array([row])), path.frames[step + 1], cause, step + 1)
            if step + 1 < len(path.actions):
                running[int(copies[row])] = path, step + 1
        if not running:
            return
        if stepwise:
            team.restore(team.snapshot(np.array(list(running), np.int64)))
            running = dict(enumerate(running.values()))


def _compare_keys(team: TeamEnv, paths: Sequence[_Path]) -> None:
    shown: dict[bytes, Frame] = {}
    for path in paths:
        for step, key in enumerate(team.snapshot_keys(np.concatenate(path.snapshots))):
            frame = path.frames[step]
            _compare(frame, shown.setdefault(key, frame), "An equal key", step, skip="rewards")


def _compare(frame: Frame, expected: Frame, cause: str, step: int, skip: str = "") -> None:
    for field, array in vars(frame).items():
        if field != skip and array.tobytes() != getattr(expected, field).tobytes():
            raise SnapshotError(f"{cause} gave other `{field}` at step {step}")
