"""What an actor may see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Observation:
    """T steps of B episodes of N agents, at the task's own sizes."""

    features: Tensor
    """[B,T,N,O], zero for an absent agent."""
    mask: Tensor
    """[B,T,N,A], true for a legal action."""
    present: Tensor
    """[B,T,N]"""
    step: Tensor
    """[B,T], the number of steps already played."""
    previous_actions: Tensor
    """[B,T,N], with NO_ACTION where there was none."""
    previous_reward: Tensor
    """[B,T], the team's."""
    state: Tensor | None = None
    """[B,T,N,S], each agent's copy of the global state, if the policy reads it."""

    @classmethod
    def from_arrays(
        cls,
        features: NDArray[np.float32],
        masks: NDArray[np.bool_],
        step: NDArray[np.int64],
        previous_actions: NDArray[np.int64],
        previous_reward: NDArray[np.floating],
        states: NDArray[np.float32] | None,
    ) -> "Observation":
        """Shapes are as in the fields, but `states` is `[B,T,S]`."""
        present, shows_the_absent = _presence(features, masks)
        if shows_the_absent:
            features = np.where(present[..., None], features, 0)
        state = None
        if states is not None:
            state = torch.from_numpy(states[:, :, None] * present[..., None])
        return cls(
            features=torch.from_numpy(features),
            mask=torch.from_numpy(masks),
            present=torch.from_numpy(present),
            step=torch.from_numpy(step),
            previous_actions=torch.from_numpy(previous_actions),
            previous_reward=torch.from_numpy(previous_reward.astype(np.float32)),
            state=state,
        )

    @classmethod
    def join_steps(cls, pieces: Sequence["Observation"]) -> "Observation":
        if len(pieces) == 1:
            return pieces[0]
        names = [name for name, value in vars(pieces[0]).items() if value is not None]
        return cls(**{name: torch.cat([getattr(p, name) for p in pieces], 1) for name in names})

    def map(self, change: Callable[[Tensor], Tensor]) -> "Observation":
        """Apply one change, along B or T, to every field."""
        fields = vars(self).items()
        return Observation(**{name: change(value) for name, value in fields if value is not None})

    def to(self, device: torch.device) -> "Observation":
        return self if self.step.device == device else self.map(lambda field: field.to(device))

    def rows(self, chosen: slice | NDArray[np.int64]) -> "Observation":
        if isinstance(chosen, slice) and chosen.indices(len(self.step)) == (0, len(self.step), 1):
            return self
        return self.map(lambda field: field[chosen])

    def steps(self, start: int, stop: int) -> "Observation":
        whole = start == 0 and stop >= self.step.shape[1]
        return self if whole else self.map(lambda field: field[:, start:stop])

    def pieces(self, steps: int) -> list["Observation"]:
        """Consecutive pieces of `steps` steps each; the last may be shorter."""
        return [self.steps(start, start + steps) for start in range(0, self.step.shape[1], steps)]

    def repeat(self, times: int) -> "Observation":
        return self.map(lambda field: repeat_rows(field, times))


@numba.njit(cache=True)
def _presence(
    features: NDArray[np.float32], masks: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], bool]:
    """Who has a legal action `[B,T,N]`, and whether any other has a feature that is not zero."""
    present, stray = np.zeros(masks.shape[:3], np.bool_), False
    for row, step, agent in np.ndindex(present.shape):
        legal = False
        for action in range(masks.shape[3]):
            legal |= masks[row, step, agent, action]
        present[row, step, agent] = legal
        for column in range(0 if legal else features.shape[3]):
            stray |= features[row, step, agent, column] != 0
    return present, stray


def repeat_rows(field: Tensor, times: int) -> Tensor:
    """All B rows, and then all of them again. A single row is not copied."""
    if times == 1:
        return field
    rows, *rest = field.shape
    return (
        field.expand(times, *rest) if rows == 1 else field.expand(times, rows, *rest).flatten(0, 1)
    )


def without_repeats(field: Tensor) -> Tensor:
    """A field's first row if `repeat` made the others, which then need no work of their own."""
    return field[:1] if field.stride(0) == 0 else field
