"""Rollouts kept as episodes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.actions import Actions
from marlkit.core.env import ABORTED, UNDECIDED, Frame, TeamEnv
from marlkit.core.episodes import Ending, Shard
from marlkit.core.errors import MarlkitError
from marlkit.core.policy import Policy
from marlkit.learning.rollout import Choose, Outcomes, rollout, waves

MAX_RECORDING_BYTES = 8 << 30


def record(
    env: TeamEnv, policy: Policy, seeds: NDArray[np.int64], choose: Choose
) -> Iterator[Shard]:
    """Play an episode from each seed, and give a shard for each wave."""
    size = 0
    for wave in waves(env, policy, len(seeds)):
        recorder = _Recorder()
        shard = recorder.shard(rollout(env, policy, seeds, wave, choose, recorder.watch))
        size += shard.bytes
        _check_size(size * len(seeds) / wave.stop, "Play fewer, or give collect a folder (out=)")
        yield shard


def record_into(
    keep: Callable[[Shard], None],
    env: TeamEnv,
    policy: Policy,
    seeds: NDArray[np.int64],
    choose: Choose,
) -> None:
    """Like `record`, without a limit on the total. A broken wave still gives what it finished."""
    for wave in waves(env, policy, len(seeds)):
        recorder = _Recorder()
        try:
            shard = recorder.shard(rollout(env, policy, seeds, wave, choose, recorder.watch))
        except BaseException:
            if finished := recorder.finished():
                keep(finished)
            raise
        keep(shard)


def _check_size(size: float, advice: str) -> None:
    if size > MAX_RECORDING_BYTES:
        raise MarlkitError(
            f"These episodes need at least {size / 2**30:.1f} GiB, and the limit for one "
            f"recording in memory is {MAX_RECORDING_BYTES >> 30} GiB. {advice}."
        )


class _Recorder:
    def __init__(self) -> None:
        # One list, so that Ctrl-C cannot leave a step half noted.
        self._steps: list[tuple[NDArray[np.int64], Actions | None, Frame]] = []
        self._bytes = 0

    def watch(self, copies: NDArray[np.int64], actions: Actions | None, frame: Frame) -> None:
        self._steps.append((copies, actions, frame))
        self._bytes += frame.features.nbytes + frame.states.nbytes
        _check_size(self._bytes, "Play fewer side by side (--copies, or marlkit.Copies)")

    def finished(self) -> Shard | None:
        """The episodes that have ended, in a wave that has not. The others are dropped."""
        ends = {
            int(copies[row]): (step, frame.won[row], not frame.terminated[row])
            for step, (copies, _, frame) in enumerate(self._steps[1:], 1)
            for row in np.flatnonzero(frame.terminated | frame.truncated)
        }
        if not ends:
            return None
        ended = np.array(sorted(ends))
        for step, (copies, actions, frame) in enumerate(self._steps):
            rows = np.isin(copies, ended)
            played = None if actions is None else actions[rows]
            self._steps[step] = ended.searchsorted(copies[rows]), played, frame.select(rows)
        lengths, won, truncated = map(np.array, zip(*(ends[copy] for copy in ended), strict=True))
        return self._shard(lengths, won, truncated)

    def shard(self, outcomes: Outcomes) -> Shard:
        return self._shard(outcomes.lengths, outcomes.won, outcomes.truncated)

    def _shard(
        self, lengths: NDArray[np.int64], won: NDArray[np.int8], truncated: NDArray[np.bool_]
    ) -> Shard:
        """Reorder what was seen step by step into episode by episode."""
        running, actions, frames = map(list, zip(*self._steps, strict=True))
        starts = np.cumsum(lengths) - lengths
        seen = [starts[copies] + copies + step for step, copies in enumerate(running)]
        played = [starts[copies] + step for step, copies in enumerate(running[1:])]
        aborted = won == ABORTED
        endings = np.where(truncated, Ending.TRUNCATED, Ending.TERMINATED)
        return Shard(
            features=_scatter([frame.features for frame in frames], seen),
            masks=_scatter([frame.masks for frame in frames], seen),
            states=_scatter([frame.states for frame in frames], seen),
            actions=_scatter(actions[1:], played),
            rewards=_scatter([frame.rewards for frame in frames[1:]], played).sum(-1),
            lengths=lengths,
            endings=np.where(aborted, Ending.TRUNCATED_UNSEEN, endings).astype("i1"),
            won=np.where(aborted, UNDECIDED, won),
        )


def _scatter(pieces: list[NDArray[Any]], rows: list[NDArray[np.int64]]) -> NDArray[Any]:
    whole = np.empty((sum(map(len, rows)), *pieces[0].shape[1:]), pieces[0].dtype)
    for piece, places in zip(pieces, rows, strict=True):
        whole[places] = piece
    return whole
