"""Causal attention to the latest steps, which fades with age (ALiBi)."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.nets import attention_loops
from marlkit.nets.compiled import check_first_order, suits_compiled_loops

Attention = Callable[[Tensor, Tensor], Tensor]
"""From the queries `[R,T,D]` and the keys and values `[R,T,2D]` of R sequences to `[R,T,D]`."""


def attend(queries: Tensor, seen: Tensor, reach: Tensor, heads: int) -> Tensor:
    """From `queries [R,T,D]` and the keys and values `seen [R,P+T,2D]` to `[R,T,D]`.

    A query attends to its own step, and to the `reach [R,T]` steps before it.
    """
    slopes = queries.new_tensor(_slopes(heads))
    if suits_compiled_loops(queries):
        tensors = (each.contiguous() for each in (queries, seen, reach))
        return _Banded.apply(*tensors, slopes)  # type: ignore[no-any-return]
    places = torch.arange(seen.shape[1], device=seen.device)
    age = places[-queries.shape[1] :, None] - places
    bias = -slopes[:, None, None] * age
    bias = bias.where((age >= 0) & (age <= reach[:, None, :, None]), -torch.inf)
    queries, keys, values = (
        part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (queries, *seen.chunk(2, -1))
    )
    weights = (queries @ keys.mT * keys.shape[-1] ** -0.5 + bias).softmax(-1)
    return (weights @ values).transpose(1, 2).flatten(2)  # type: ignore[no-any-return]


@cache
def _slopes(heads: int) -> NDArray[np.float32]:
    return (2 ** -np.linspace(1, 6, heads)).astype(np.float32)


class _Banded(torch.autograd.Function):
    """On the CPU, a product for each head of each row costs more to call than to work out."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, seen: Tensor, reach: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(queries, seen, reach, slopes)
        outputs = torch.empty_like(queries)
        _call(attention_loops.forward, queries, seen, reach, outputs, slopes)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order()
        queries, seen, reach, slopes = ctx.saved_tensors
        gradients = torch.empty_like(queries), torch.zeros_like(seen)
        given = queries, seen, reach, gradient.contiguous()
        _call(attention_loops.backward, *given, *gradients, slopes)
        return *gradients, None, None


def _call(loop: Callable[..., None], *tensors: Tensor) -> None:
    loop(*(tensor.detach().numpy() for tensor in tensors))


class CachedAttention:
    """For the next T steps of R sequences, whose latest keys and values are in `cache [R,C,2D]`."""

    def __init__(self, cache: Tensor, heads: int) -> None:
        self.cache, self._heads = cache, heads

    def __call__(self, queries: Tensor, keys_values: Tensor, reach: Tensor) -> Tensor:
        seen = torch.cat([self.cache, keys_values], 1)
        self.cache = seen[:, queries.shape[1] :]
        return attend(queries, seen, reach, self._heads)
