"""The one container for rollouts, replay and datasets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.spec import TeamSpec


class Ending(IntEnum):
    TERMINATED = 0
    TRUNCATED = 1
    TRUNCATED_UNSEEN = 2
    """Cut short, and the source did not keep the final observation: its row is a filler."""


@dataclass(frozen=True)
class Episode:
    """T steps. The arrays are views into a shard."""

    features: NDArray[np.float32]
    """[T+1,N,O]"""
    masks: NDArray[np.bool_]
    """[T+1,N,A]"""
    states: NDArray[np.float32]
    """[T+1,S]"""
    actions: NDArray[np.int64]
    """[T,N]"""
    rewards: NDArray[np.float64]
    """[T], the team's."""
    ending: Ending

    @property
    def known_steps(self) -> int:
        """Those whose outcome is known. Without a final observation, the last seen is final."""
        return len(self.rewards) - (self.ending == Ending.TRUNCATED_UNSEEN)


@dataclass(frozen=True)
class Shard:
    """E episodes laid end to end, without padding. The fields are those of `Episode`."""

    features: NDArray[np.float32]
    masks: NDArray[np.bool_]
    states: NDArray[np.float32]
    actions: NDArray[np.int64]
    rewards: NDArray[np.float64]
    lengths: NDArray[np.int64]
    """[E]"""
    endings: NDArray[np.int8]
    """[E]"""
    won: NDArray[np.int8]
    """[E]"""

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def episode(self, index: int) -> Episode:
        start, length = int(self.starts[index]), int(self.lengths[index])
        played = slice(start, start + length)
        seen = slice(start + index, start + index + length + 1)
        return Episode(
            self.features[seen],
            self.masks[seen],
            self.states[seen],
            self.actions[played],
            self.rewards[played],
            Ending(self.endings[index]),
        )

    def part(self, first: int, stop: int) -> "Shard":
        """Episodes `first` to `stop` − 1, as views."""
        start, end = self.starts[first], self.starts[stop - 1] + self.lengths[stop - 1]
        played, seen = slice(start, end), slice(start + first, end + stop)
        return Shard(
            self.features[seen],
            self.masks[seen],
            self.states[seen],
            self.actions[played],
            self.rewards[played],
            self.lengths[first:stop],
            self.endings[first:stop],
            self.won[first:stop],
        )


class Episodes:
    """Whole episodes of one task: all of those in `shards`, or the ones numbered `chosen`."""

    def __init__(
        self, spec: TeamSpec, shards: Sequence[Shard], *, chosen: NDArray[np.int64] | None = None
    ) -> None:
        self.spec = spec
        self._stored, self._chosen = tuple(shards), chosen
        self._firsts = np.cumsum([0, *(len(shard.lengths) for shard in self._stored)])

    def __len__(self) -> int:
        return int(self._firsts[-1]) if self._chosen is None else len(self._chosen)

    def __getitem__(self, index: int) -> Episode:
        index = range(len(self))[index]
        shard, place = self._locate(index if self._chosen is None else int(self._chosen[index]))
        return shard.episode(place)

    def __iter__(self) -> Iterator[Episode]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        summary = f"episodes={len(self)}, steps={self.steps}, mean_return={self.mean_return:.4g}"
        return f"{type(self).__name__}({summary})"

    @cached_property
    def shards(self) -> tuple[Shard, ...]:
        """Exactly these episodes, in order."""
        return tuple(self.stretches())

    def stretches(self) -> Iterator[Shard]:
        """`shards` one by one, since a scattered choice has nearly one for each episode."""
        if self._chosen is None:
            yield from self._stored
            return
        breaks = (np.diff(self._chosen, prepend=-2) != 1) | np.isin(self._chosen, self._firsts)
        for start, stop in pairwise(np.flatnonzero(np.append(breaks, True))):
            shard, first = self._locate(self._chosen[start])
            yield shard.part(first, first + int(stop - start))

    @cached_property
    def steps(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def returns(self) -> NDArray[np.float64]:
        """[E], the team's undiscounted return in each episode."""
        return self._gather([np.add.reduceat(s.rewards, s.starts) for s in self._stored])

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """[E]"""
        return self._gather([shard.lengths for shard in self._stored])

    @cached_property
    def endings(self) -> NDArray[np.int8]:
        """[E], each an `Ending`."""
        return self._gather([shard.endings for shard in self._stored])

    @cached_property
    def won(self) -> NDArray[np.int8]:
        """[E]: 1, 0, or −1 if unknown."""
        return self._gather([shard.won for shard in self._stored])

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def mean_length(self) -> float:
        return self.steps / len(self)

    def _locate(self, number: int) -> tuple[Shard, int]:
        shard = int(self._firsts.searchsorted(number, side="right")) - 1
        return self._stored[shard], number - int(self._firsts[shard])

    def _gather(self, by_shard: Sequence[NDArray[Any]]) -> NDArray[Any]:
        values = np.concatenate(by_shard or [np.zeros(0)])
        return values if self._chosen is None else values[self._chosen]
