"""Where and how imported episodes end."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.env import UNDECIDED
from marlkit.core.episodes import Ending, Shard
from marlkit.data.fields import Counts, Flags

MAX_UNLEARNED_FRACTION = 0.5


def before_limit(lengths: Counts, limit: int | None) -> Flags:
    """The episodes that cannot be time-outs. With no limit known, the longest may be."""
    return lengths < (limit or int(lengths.max()))


def lengths_between(marks: Flags) -> Counts:
    """Of episodes laid end to end. Steps after the last mark are one that was cut short."""
    return np.diff(np.append(np.flatnonzero(marks[:-1]) + 1, len(marks)), prepend=0)


def endings_of(terminated: Flags, has_finals: bool) -> NDArray[Any]:
    cut_short = Ending.TRUNCATED if has_finals else Ending.TRUNCATED_UNSEEN
    return np.where(terminated, Ending.TERMINATED, cut_short)


def with_endings(
    shards: Sequence[Shard], endings: NDArray[Any], won: NDArray[Any] | int = UNDECIDED
) -> list[Shard]:
    """`endings` and `won` are `[E]`, over all the shards."""
    cuts = np.cumsum([len(shard.lengths) for shard in shards[:-1]], dtype=np.int64)
    parts = (np.split(each.astype(np.int8), cuts) for each in np.broadcast_arrays(endings, won))
    return [replace(s, endings=e, won=w) for s, e, w in zip(shards, *parts, strict=True)]


def check_assumed_timeouts(shards: Sequence[Shard]) -> None:
    """For episodes whose endings were inferred: raise if most of the reward depends on that."""
    if (fraction := _compute_unlearned_fraction(shards)) > MAX_UNLEARNED_FRACTION:
        longest = max(int(shard.lengths.max()) for shard in shards)
        raise ValueError(
            f"{fraction:.0%} of the reward is on the last steps of episodes that may be timeouts, "
            "and those steps would not be learned from. If the episodes terminated, set terminals "
            f"in plain arrays, or give an episode_length (--episode-length) above {longest} for "
            "a file with end flags. If they timed out, give their time limit as episode_length"
        )


def warn_of_unlearned_reward(path: Path, shards: Sequence[Shard]) -> None:
    """A task that pays at its last step would otherwise teach a critic nothing, in silence."""
    if (fraction := _compute_unlearned_fraction(shards)) > MAX_UNLEARNED_FRACTION:
        warnings.warn(
            f"{fraction:.0%} of the reward in {path} is on the last steps of episodes that may "
            "have been cut short, and those steps are not learned from. If the episodes truly "
            "ended, see 'Endings' in docs/importing.md.",
            stacklevel=3,
        )


def _compute_unlearned_fraction(shards: Sequence[Shard]) -> float:
    lost = total = 0.0
    for shard in shards:
        lasts = (shard.starts + shard.lengths - 1)[shard.endings == Ending.TRUNCATED_UNSEEN]
        lost += np.abs(shard.rewards[lasts]).sum()
        total += np.abs(shard.rewards).sum()
    return lost / total if total else 0.0
