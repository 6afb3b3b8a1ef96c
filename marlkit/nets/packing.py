"""The tokens of a padded batch that need computing. In SMAC, they are under half of it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]

STEP_ROWS = 8
"""oneDNN compiles code for each size that it meets, so sizes are rounded up to make them few."""


@dataclass(frozen=True)
class Packing:
    """M tokens of `[B,T,N]`, in the order that a body wants them."""

    shape: tuple[int, int, int]
    rows: Indices
    """[M], into the flattened batch."""

    @classmethod
    def alone(cls, needed: NDArray[np.bool_]) -> "Packing | None":
        """For tokens that do not depend on each other; None if it would save too little."""
        return cls(needed.shape, np.flatnonzero(needed)) if 0 < needed.mean() < 0.8 else None

    @classmethod
    def by_sequence(cls, needed: NDArray[np.bool_]) -> "Packing":
        """Each agent's steps up to its last needed one, and then the next agent's."""
        episode, agent, place = np.nonzero(np.arange(needed.shape[1]) < _lengths(needed)[..., None])
        return cls(needed.shape, np.ravel_multi_index((episode, place, agent), needed.shape))

    @classmethod
    def by_step(cls, needed: NDArray[np.bool_]) -> "Packing":
        """About the same tokens, a step at a time. In each, the longest sequences come first."""
        lengths = _lengths(needed).ravel()
        order = np.argsort(-lengths, kind="stable")
        going = (np.arange(needed.shape[1])[:, None] < lengths).sum(1, keepdims=True)
        place, rank = np.nonzero(np.arange(len(order)) < going + -going % STEP_ROWS)
        episode, agent = np.divmod(order[rank], needed.shape[2])
        return cls(needed.shape, np.ravel_multi_index((episode, place, agent), needed.shape))

    @property
    def places(self) -> Indices:
        """[M], counted from the start of each token's sequence."""
        return self.rows // self.shape[2] % self.shape[1]

    def pack(self, field: Tensor) -> Tensor:
        """From `[B,T,N,...]`, or what broadcasts to it, to the M tokens and up to 6% of filler."""
        filler = -len(self.rows) % (1 << max(len(self.rows).bit_length() - 5, 0))
        rows = torch.from_numpy(np.concatenate([self.rows, np.zeros(filler, np.int64)]))
        return field.expand(*self.shape, *field.shape[3:]).flatten(0, 2).index_select(0, rows)

    def unpack(self, tokens: Tensor) -> Tensor:
        """Back to `[B,T,N,F]`, with zeros for the rest."""
        whole = tokens.new_zeros(prod(self.shape), tokens.shape[1])
        whole.index_copy_(0, torch.from_numpy(self.rows), tokens[: len(self.rows)])
        return whole.view(*self.shape, -1)


def computed_where(where: Tensor, function: Callable[..., Tensor], *fields: Tensor) -> Tensor:
    """`function(*fields)`, from `[B,T,...]` each to `[B,T]`, and right only `where [B,T]` holds.

    It must treat each step on its own. The work on the others is then saved.
    """
    packing = Packing.alone(where.numpy()[..., None]) if where.is_cpu else None
    if packing is None:
        return function(*fields)
    packed = function(*(packing.pack(field[:, :, None])[:, None] for field in fields))
    return packing.unpack(packed)[:, :, 0, 0]


def _lengths(needed: NDArray[np.bool_]) -> Indices:
    """[B,N]"""
    return np.asarray((needed * np.arange(1, needed.shape[1] + 1)[:, None]).max(1))
