"""Checking, cutting and merging shards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.actions import is_legal
from marlkit.core.env import UNDECIDED
from marlkit.core.episodes import Ending, Shard
from marlkit.core.spec import TeamSpec

SHARD_BYTES = 64 << 20
PIECE_BYTES = 16 << 20
MOST_PIECES = 20_000
"""In one merge. The views of a very short episode take more memory than its data."""
MAX_STEP_VALUES = 1 << 28
"""Features, mask entries and state of all agents together: 1 GiB a step."""


def merge_shards(shards: Iterable[Shard]) -> Iterator[Shard]:
    """The same episodes in shards of about SHARD_BYTES, made one at a time."""
    group: list[Shard] = []
    size = 0
    for piece in (piece for shard in shards for _, piece in _pieces(shard)):
        group.append(piece)
        size += piece.bytes
        if size >= SHARD_BYTES or len(group) == MOST_PIECES:
            yield _concatenated(group)
            group, size = [], 0
    if group:
        yield _concatenated(group)


def _concatenated(shards: Sequence[Shard]) -> Shard:
    names = shards[0].arrays
    return Shard(**{name: np.concatenate([getattr(s, name) for s in shards]) for name in names})


def _pieces(shard: Shard) -> Iterator[tuple[int, Shard]]:
    """Views of about PIECE_BYTES, each after the number of its first episode."""
    if shard.bytes <= PIECE_BYTES:
        yield 0, shard
        return
    piece_of_episode = shard.starts // max(1, len(shard.rewards) * PIECE_BYTES // shard.bytes)
    firsts = np.unique(piece_of_episode, return_index=True)[1].tolist()
    for first, stop in pairwise([*firsts, len(shard.lengths)]):
        yield first, shard.part(first, stop)


def check_stored_spec(spec: TeamSpec) -> None:
    """Raise a ValueError if a file's header claims what no environment has."""
    if not spec.agents or len(set(spec.names)) < spec.size:
        raise ValueError("it must name one or more agents, each once")
    for part in (part for agent in spec.agents for part in agent.parts):
        if part.categories and len(part.categories) != prod(part.shape):
            raise ValueError("an observation's categories do not match its shape")
    # A block without fields has no width, but its count is still walked through.
    things = sum(block.count for block in spec.blocks + spec.state_blocks if not block.fields)
    if things > 1 << 16:
        raise ValueError("its blocks count things that have no features")
    if spec.size * (spec.features + spec.actions) + spec.state_size > MAX_STEP_VALUES:
        raise ValueError(f"one step would hold more than {MAX_STEP_VALUES:,} numbers")


def check_shard(spec: TeamSpec, arrays: Mapping[str, NDArray[Any]]) -> Shard:
    """A shard of `arrays`, or a ValueError that names the field at fault."""
    shard = Shard(**arrays)
    episodes, steps = len(shard.lengths), len(shard.rewards)
    rows = steps + episodes
    layout = {
        "features": (np.float32, (rows, spec.size, spec.features)),
        "masks": (np.bool_, (rows, spec.size, spec.actions)),
        "states": (np.float32, (rows, spec.state_size)),
        "actions": (np.int64, (steps, spec.size)),
        "rewards": (np.float64, (steps,)),
        "lengths": (np.int64, (episodes,)),
        "endings": (np.int8, (episodes,)),
        "won": (np.int8, (episodes,)),
    }
    for name, (dtype, shape) in layout.items():
        array = arrays[name]
        if array.dtype != dtype or array.shape != shape:
            raise ValueError(
                f"{name} is {array.dtype} {array.shape}, and should be {dtype.__name__} {shape}"
            )
        # The extremes show both faults, and need no temporary array.
        if array.dtype.kind == "f" and not np.isfinite(_extremes(array)).all():
            raise ValueError(f"{name} holds NaN or infinity")
    if not episodes or shard.lengths.min() < 1 or sum(shard.lengths.tolist()) != steps:
        raise ValueError("lengths must be positive, and add up to the number of steps")
    if not np.isin(shard.endings, list(Ending)).all():
        raise ValueError("endings holds an unknown value")
    if not np.isin(shard.won, (0, 1, UNDECIDED)).all():
        raise ValueError("won holds an unknown value")
    for first, piece in _pieces(shard):
        _check_actions(piece, first)
    return shard


def _extremes(array: NDArray[Any]) -> tuple[float, float]:
    return array.min(initial=0), array.max(initial=0)


def _check_actions(shard: Shard, first_episode: int) -> None:
    episode_of_step = np.repeat(np.arange(len(shard.lengths)), shard.lengths)
    masks = shard.masks[np.arange(len(shard.rewards)) + episode_of_step]
    legal = is_legal(shard.actions, masks)
    if not legal.all():
        episode = first_episode + episode_of_step[legal.all(-1).argmin()]
        raise ValueError(f"actions holds one that its mask forbids, in episode {episode}")
