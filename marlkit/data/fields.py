"""The arrays that another tool's file declares, and the checks that come before reading them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marlkit.core.errors import MarlkitError

MAX_BYTES = 8 << 30
MAX_PIECE_BYTES = 256 << 20
"""For what can only be read whole: a padded episode, or a compressed chunk."""
MAX_COUNTS = {"agents": 10_000, "actions": 100_000}
ALL = slice(None)

Flags = NDArray[np.bool_]
Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Field:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    source: Callable[[slice], ArrayLike]
    """Reads a range of the first axis."""

    @classmethod
    def of(cls, name: str, array: Any) -> Self:
        return cls(name, array.shape or (), array.dtype, array.__getitem__)

    @property
    def bytes(self) -> int:
        return prod(self.shape) * max(self.dtype.itemsize, 4)

    @property
    def axes(self) -> int:
        """How many there are, without trailing ones of size 1."""
        return max((axis for axis, size in enumerate(self.shape, 1) if size != 1), default=0)

    def read(self, part: slice = ALL, episode: int = 0) -> NDArray[Any]:
        try:
            return np.asarray(self.source(part)).reshape(-1, *self.shape[1:])
        except Exception:
            # Each codec has exceptions of its own.
            raise ValueError(f"{self.name} is damaged, in or after episode {episode}") from None


FieldOpeners = Mapping[str, Callable[[], Field]]
"""A file's fields by name. Opening one reads its shape and dtype, and may raise a ValueError."""


class Sizes(dict[str, int]):
    """The size of each named axis, on which all fields must agree."""

    def __init__(self) -> None:
        self._set_by: dict[str, str] = {}

    def fit(self, field: Field, *axes: str) -> Field:
        """The field with just these axes. Any others must have size 1."""
        name, shape = field.name, field.shape
        if field.dtype.kind not in "biuf":
            raise ValueError(f"{name} holds {field.dtype}, and should hold numbers")
        if not field.axes <= len(axes) <= len(shape) or min(shape) < 1:
            raise ValueError(
                f"{name} has shape {shape}, and should be [{', '.join(axes)}], with none empty"
            )
        for axis, size in zip(axes, shape, strict=False):
            if size > MAX_COUNTS.get(axis, size):
                raise ValueError(f"{name} has {size:,} {axis}; the limit is {MAX_COUNTS[axis]:,}")
            other = self._set_by.setdefault(axis, name)
            if self.setdefault(axis, size) != size:
                raise ValueError(f"{name} has {size} {axis}, and {other} has {self[axis]}")
        return replace(field, shape=shape[: len(axes)])

    def fit_team_or_agents(self, field: Field, *axes: str) -> Field:
        """For rewards and end flags, which come either way. The last axis is 1 or the agents."""
        if field.axes > len(axes):
            return self.fit(field, *axes, "agents")
        return replace(field, shape=(*self.fit(field, *axes).shape, 1))


def check_total(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"it unpacks to {size / 2**30:,.1f} GiB, and the limit is {MAX_BYTES >> 30} GiB. "
            "Load it in smaller parts"
        )


def check_piece(what: str, size: int) -> None:
    if size > MAX_PIECE_BYTES:
        raise ValueError(
            f"{what} unpacks to {size >> 20:,} MiB, and the limit is {MAX_PIECE_BYTES >> 20} MiB"
        )


def check_same_team(parts: Iterable[tuple[Path, Sizes]]) -> None:
    (first, expected), *others = parts
    for file, sizes in others:
        for axis in ("agents", "features", "actions", "state features"):
            if sizes[axis] != expected[axis]:
                raise MarlkitError(
                    f"{file} has {sizes[axis]} {axis}, and {first} has {expected[axis]}. "
                    "Parts must be of one environment."
                )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside becomes one line that names `path`."""
    try:
        yield
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise MarlkitError(f"Cannot read {path}: {' '.join(str(error).split())}.") from None


def listing(folder: Path) -> list[Path]:
    """What a folder holds, with part_2 before part_10."""
    # Hidden ones are what macOS and unfinished copies leave behind.
    shown = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(shown, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name))
