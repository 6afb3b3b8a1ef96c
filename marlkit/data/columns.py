"""A field divided into episodes, so that a bad value can be traced to its episode and step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.data.fields import ALL, Counts, Field, Flags


@dataclass(frozen=True)
class Column:
    """Reads a range of episodes as rows laid end to end, whichever way they are stored."""

    field: Field
    lengths: Counts
    """[E], in steps."""
    padded: bool
    """Whether the field is `[E,rows,...]`, and not `[rows,...]`."""
    extra_row: bool = False
    """Whether each episode's steps are followed by a row for its end."""
    finals: Field | None = None
    """[E,...], those rows where they are stored apart."""
    first_episode: int = 0
    """What errors call episode 0."""

    @property
    def has_finals(self) -> bool:
        return self.extra_row or self.finals is not None

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.field.shape[1 + self.padded :]

    def read(self, episodes: slice = ALL) -> NDArray[Any]:
        first, stop, _ = episodes.indices(len(self.lengths))
        counts = self.lengths[episodes] + self.extra_row
        if self.padded:
            rows = self.field.read(episodes, first)
            rows = rows[np.arange(rows.shape[1]) < counts[:, None]]
        else:
            rows = self.field.read(slice(*self._starts[[first, stop]].tolist()), first)
        if self.finals is None:
            return rows
        finals = self.finals.read(episodes, first)
        return np.insert(rows.astype(np.result_type(rows, finals)), counts.cumsum(), finals, 0)

    def numbers(self, episodes: slice, dtype: type = np.float32) -> NDArray[Any]:
        stored = self.read(episodes)
        with np.errstate(over="ignore", invalid="ignore"):
            values: NDArray[Any] = stored.astype(dtype, order="C", copy=False)
            self.refuse("holds NaN or infinity", ~np.isfinite(values), episodes)
            if stored.dtype.kind in "iu":
                fault = f"holds an integer that {values.dtype} cannot represent"
                is_changed = values.astype(stored.dtype) != stored
                self.refuse(fault, is_changed, episodes, fix="Rescale it, and store it as floats")
        return values

    def flags(self, episodes: slice = ALL) -> Flags:
        values = self.read(episodes)
        self.refuse("is neither 0 nor 1", (values != 0) & (values != 1), episodes)
        return np.ascontiguousarray(values == 1)

    def refuse(self, fault: str, bad: Flags, episodes: slice = ALL, fix: str = "") -> None:
        """Name the first row of these episodes in which anything is `bad [rows,...]`."""
        if not bad.any():
            return
        row = int(bad.reshape(len(bad), -1).any(-1).argmax())
        lengths = self.lengths[episodes]
        starts = np.append(0, np.cumsum(lengths + self.has_finals))
        index = int(starts.searchsorted(row, side="right")) - 1
        step = row - starts[index]
        field = self.finals if self.finals and step == lengths[index] else self.field
        episode = self.first_episode + (episodes.start or 0) + index
        message = f"{field.name} {fault}, in episode {episode} at step {step}"
        raise ValueError(f"{message}. {fix}" if fix else message)

    @cached_property
    def _starts(self) -> Counts:
        return np.append(0, np.cumsum(self.lengths + self.extra_row))
