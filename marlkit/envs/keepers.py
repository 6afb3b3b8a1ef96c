"""The two ways to take snapshots of a PettingZoo environment: copying it, and replaying it.

A snapshot is bytes: a record of the step count and of what the agents see, and then the state.
A restored copy is no more than its snapshot, which each of its steps loads and replaces.
"""

from abc import ABC, abstractmethod
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.env import Frame, SnapshotError
from marlkit.core.errors import MarlkitError
from marlkit.envs.outside import DIGEST_BYTES, OutsideState, forbid_entropy, own_generators_only
from marlkit.envs.pickling import Copier
from marlkit.envs.taint import Taint

if TYPE_CHECKING:
    from marlkit.envs.copies import PettingZooCopies

_KEEPERS = count()
_OUTSIDE = "state in a class attribute, a global or a closure"
_ASK_FOR_REPLAY = 'set metadata["snapshots"] = "replay"'


class Keeper(ABC):
    def __init__(self, team: "PettingZooCopies") -> None:
        self.team = team
        self.restored: list[bytes] = []
        """Each copy, from a restore until the next reset."""
        self.taint: Taint | None = None
        """Set while a search runs. It must be in every copy, and outlast every reset."""
        self._live: list[tuple[bytes, list[int]]] = []
        """Each copy's record, and its seed followed by its actions, from a reset."""
        blank = vars(Frame.blank(team.spec, 1))
        # Without the rewards, so that two ways to one state give one snapshot.
        self._fields = [name for name in blank if name != "rewards"]
        shown = [(name, blank[name].dtype, blank[name].shape[1:]) for name in self._fields]
        self._record = np.dtype([("steps", "<i8"), ("keeper", "V8"), *shown])
        self._mark = next(_KEEPERS).to_bytes(8)

    @abstractmethod
    def save(self, env: Any, path: list[int]) -> bytes:
        """The state of `env`, which has played `path`."""

    @abstractmethod
    def play(self, record: bytes, state: bytes, chosen: list[int], frame: Frame, row: int) -> bytes:
        """Play a step from a snapshot, fill a blank row of `frame`, and return the next state."""

    def note_reset(self, seeds: NDArray[np.int64], frame: Frame) -> None:
        self.restored = []
        self._live = [(self.record(0, frame, row), [s]) for row, s in enumerate(seeds.tolist())]

    def note_step(
        self, actions: NDArray[np.int64], copies: NDArray[np.int64], frame: Frame
    ) -> None:
        for row, copy in enumerate(copies.tolist()):
            record, path = self._live[copy]
            path += actions[row].tolist()
            self._live[copy] = self.record(_steps(record) + 1, frame, row), path

    def snapshot(self, copy: int) -> bytes:
        if self.restored:
            return self.restored[copy]
        record, path = self._live[copy]
        return record + self.save(self.team.envs[copy], path)

    def restore(self, snapshots: list[bytes]) -> Frame:
        if not all(type(each) is bytes and each[8:16] == self._mark for each in snapshots):
            raise MarlkitError("This snapshot is of another environment.")
        self.restored = snapshots
        size = self._record.itemsize
        records = np.frombuffer(b"".join(each[:size] for each in snapshots), self._record)
        frame = Frame.blank(self.team.spec, len(snapshots))
        for name in self._fields:
            getattr(frame, name)[:] = records[name]
        return frame

    def step(self, actions: NDArray[np.int64], copies: NDArray[np.int64]) -> Frame:
        frame, size = Frame.blank(self.team.spec, len(copies)), self._record.itemsize
        for row, (copy, chosen) in enumerate(zip(copies.tolist(), actions.tolist(), strict=True)):
            record, state = self.restored[copy][:size], self.restored[copy][size:]
            state = self.play(record, state, chosen, frame, row)
            self.restored[copy] = self.record(_steps(record) + 1, frame, row) + state
        return frame

    def record(self, steps: int, frame: Frame, row: int) -> bytes:
        shown = (getattr(frame, name)[row].tobytes() for name in self._fields)
        return b"".join((steps.to_bytes(8, "little"), self._mark, *shown))


class Copying(Keeper):
    """The state is a digest of what lies outside the environment, and a dump of the rest."""

    def __init__(self, team: "PettingZooCopies", outside: OutsideState) -> None:
        super().__init__(team)
        self._outside, self._copier = outside, Copier()
        self._share_outside()
        self._copier.share_large_arrays(team.envs[0])

    def note_reset(self, seeds: NDArray[np.int64], frame: Frame) -> None:
        super().note_reset(seeds, frame)
        self._share_outside()

    def _share_outside(self) -> None:
        """So that `self.cell is WALL` still holds in a copy, and an alias stays one."""
        self._copier.share(self._outside.objects())
        self._copier.share(self.taint.placeholders.values() if self.taint else ())

    def save(self, env: Any, path: list[int]) -> bytes:
        try:
            return self._outside.digest() + self._copier.dump(env)
        except Exception as error:
            raise _not_copied(f"it cannot be pickled ({error!r})") from error

    def step(self, actions: NDArray[np.int64], copies: NDArray[np.int64]) -> Frame:
        # Once for the batch, since a generator does not come back to an earlier state.
        with own_generators_only():
            return super().step(actions, copies)

    def play(self, record: bytes, state: bytes, chosen: list[int], frame: Frame, row: int) -> bytes:
        step, uses = _steps(record) + 1, self._copier.uses
        uses.clear()
        try:
            env = self._copier.load(state[DIGEST_BYTES:])
            with forbid_entropy():
                self.team.advance(env, step, chosen, frame, row)
        except MarlkitError:
            raise
        except Exception as error:
            if not uses:
                raise _not_copied(f"step {step} of a copy raised {error!r}") from error
        if uses:
            raise _not_copied(f"step {step} uses a {uses[0]}")
        after = self.save(env, [])
        if after[:DIGEST_BYTES] != state[:DIGEST_BYTES]:
            raise _not_copied(f"at step {step} it has changed {_OUTSIDE}")
        return after


class Replaying(Keeper):
    """The state is the seed and the actions. The first copy plays them all, one at a time."""

    def __init__(self, team: "PettingZooCopies", outside: OutsideState | None) -> None:
        """With `outside`, a reset must always leave that state as it did before."""
        super().__init__(team)
        self._outside = outside
        self._digests: dict[int, bytes] = {}
        """Of the outside state after a reset, by seed."""
        self._played: bytes | None = None

    def note_reset(self, seeds: NDArray[np.int64], frame: Frame) -> None:
        super().note_reset(seeds, frame)
        self._played = None
        # New instances may have changed that state since the last search.
        self._digests.clear()

    def save(self, env: Any, path: list[int]) -> bytes:
        return np.array(path, np.int64).tobytes()

    def play(self, record: bytes, state: bytes, chosen: list[int], frame: Frame, row: int) -> bytes:
        env, played, self._played = self.team.envs[0], self._played, None
        seed, *actions = np.frombuffer(state, np.int64).tolist()
        if state != played:
            shown = Frame.blank(self.team.spec, 1)
            self.team.begin(env, seed, shown, 0)
            self._check_outside(seed)
            if self.taint:
                self.taint.apply()
        with own_generators_only(), forbid_entropy():
            if state != played:
                self._catch_up(shown, actions, record)
            self.team.advance(env, _steps(record) + 1, chosen, frame, row)
        self._played = state + self.save(env, chosen)
        return self._played

    def _catch_up(self, shown: Frame, actions: list[int], record: bytes) -> None:
        """Play `actions` after a reset that gave `shown`. They must lead to `record`."""
        spec, step = self.team.spec, 0
        while step < _steps(record) and not (shown.terminated[0] or shown.truncated[0]):
            chosen, shown = actions[step * spec.size : (step + 1) * spec.size], Frame.blank(spec, 1)
            step += 1
            self.team.advance(self.team.envs[0], step, chosen, shown, 0)
        if self.record(step, shown, 0) != record:
            raise SnapshotError(f"The same seed and actions gave another frame at step {step}")

    def _check_outside(self, seed: int) -> None:
        digest = self._outside.digest() if self._outside else b""
        if self._digests.setdefault(seed, digest) != digest:
            raise describe_outside_change()


def describe_outside_change() -> SnapshotError:
    """Return the error for outside state that differs between resets with the same seed."""
    return SnapshotError(
        f"The environment keeps {_OUTSIDE} from one episode to the next. If that cannot affect "
        f"play, move it to an instance attribute, or {_ASK_FOR_REPLAY}"
    )


def _steps(record: bytes) -> int:
    return int.from_bytes(record[:8], "little")


def _not_copied(cause: str) -> SnapshotError:
    return SnapshotError(f"The environment cannot be copied, since {cause}: {_ASK_FOR_REPLAY}")
