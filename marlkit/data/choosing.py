"""Which episodes a filter keeps, and which go into each part of a split."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike, NDArray

from marlkit.core.env import UNDECIDED
from marlkit.core.episodes import Episodes
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Count, Finite, Seed, checked

Numbers = NDArray[np.int64]
Share = Annotated[float, Meta(gt=0, le=1)]
RETURN_TOLERANCE = 1e-6
"""Relative. Rewards that should add up to 20 often give 19.9999999."""


def numbers_of(which: ArrayLike, count: int) -> Numbers:
    """A mask over `count` episodes, or their numbers, as numbers."""
    given = np.asarray(which)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise MarlkitError("Select episodes with a list of their numbers, or a boolean for each.")
    try:
        numbers: Numbers = np.arange(count)[given if given.size else []]
    except IndexError as error:
        raise MarlkitError(f"The dataset has {count:,} episodes: {error}.") from None
    if not len(numbers):
        raise MarlkitError("The selection holds no episode.")
    return numbers


def passing(
    data: Episodes,
    min_return: float | None,
    max_return: float | None,
    min_length: int | None,
    max_length: int | None,
    won: bool | None,
    best: float | None,
) -> Numbers:
    keep = np.ones(len(data), np.bool_)
    for name, limit, kind, values, beyond in (
        ("min_return", min_return, Finite, data.returns, np.less),
        ("max_return", max_return, Finite, data.returns, np.greater),
        ("min_length", min_length, Count, data.lengths, np.less),
        ("max_length", max_length, Count, data.lengths, np.greater),
    ):
        if limit is not None:
            limit = checked(name, limit, kind)
            slack = RETURN_TOLERANCE if kind is Finite else 0
            keep &= ~beyond(values, limit) | np.isclose(values, float(limit), slack, slack / 1000)
    if won is not None:
        if (data.won == UNDECIDED).all():
            raise MarlkitError("This dataset does not say which episodes were won.")
        keep &= data.won == checked("won", won, bool)
    numbers = np.flatnonzero(keep)
    if not len(numbers):
        raise MarlkitError(
            f"No episode passes the filter. Returns run from {data.returns.min():g} to "
            f"{data.returns.max():g}, lengths from {data.lengths.min()} to {data.lengths.max()}, "
            f"and {(data.won == 1).sum():,} of {len(data):,} episodes are wins."
        )
    if best is None:
        return numbers
    count = max(1, round(checked("best", best, Share) * len(numbers)))
    return np.sort(numbers[np.argsort(-data.returns[numbers], kind="stable")[:count]])


def dealt(count: int, shares: float | Sequence[float], seed: int) -> list[Numbers]:
    """`count` episodes dealt at random. What the shares leave over is one more part."""
    sizes: list[float] = checked("shares", shares, Annotated[list[Share], Meta(min_length=1)])
    total = math.fsum(sizes)
    if math.isclose(total, 1):
        sizes.pop()
    elif total > 1:
        raise MarlkitError(f"The shares add up to {total:g}, and may add up to 1 at most.")
    if not sizes:
        raise MarlkitError("A split needs two parts or more. Give a share below 1, such as 0.9.")
    order = np.random.default_rng(checked("seed", seed, Seed)).permutation(count)
    parts = np.split(order, np.rint(np.cumsum(sizes) * count).astype(int))
    if not all(map(len, parts)):
        raise MarlkitError(f"With only {count:,} episodes, these shares leave a part empty.")
    return [np.sort(part) for part in parts]
