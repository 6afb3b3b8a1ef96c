"""Ways to choose among the legal actions. Scores and masks are `[...,A]`."""

from typing import Any, overload

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.core.env import NO_ACTION
from marlkit.core.errors import MarlkitError

Scores = NDArray[np.floating]
Masks = NDArray[np.bool_]
Actions = NDArray[np.int64]

NAN_SCORE = "The policy gave a NaN score to a legal action."


@overload
def greedy_actions(scores: Scores, masks: Masks) -> Actions: ...


@overload
def greedy_actions(scores: Tensor, masks: Tensor) -> Tensor: ...


def greedy_actions(scores: Any, masks: Any) -> Actions | Tensor:
    """The first legal action of highest score, or NO_ACTION where none is legal.

    Tensors stay on their device. On a GPU, looking for NaN is left to the caller.
    """
    check_scores_shape(scores.shape, masks.shape)
    if isinstance(scores, Tensor):
        if scores.is_cpu:
            return torch.from_numpy(greedy_actions(scores.numpy(force=True), masks.numpy()))
        return _first_best(scores, masks).byte().argmax(-1).where(masks.any(-1), NO_ACTION)
    width = scores.shape[-1]
    actions = _choose(scores.reshape(1, -1, width), masks.reshape(-1, width))
    return actions.astype(np.int64).reshape(scores.shape[:-1])


def count_greedy_actions(scores: Tensor, masks: Tensor) -> Tensor:
    """How many of B samples choose each action: from `scores [B,...,A]` to `[...,A]`.

    The counts stay on the device, and may be added up there. `read_totals` fetches them.
    """
    check_scores_shape(scores.shape[1:], masks.shape)
    if not scores.is_cpu:
        counts = _first_best(scores, masks).sum(0, dtype=torch.float64)
        return counts.masked_fill((scores.isnan() & masks).any(0), torch.nan)
    rows = masks.numpy().reshape(-1, masks.shape[-1])
    counted = _count(_choose(scores.numpy().reshape(-1, *rows.shape), rows), rows)
    return torch.from_numpy(counted.reshape(masks.shape))


def read_totals(totals: Tensor) -> NDArray[np.float64]:
    """Sums over samples, of which any NaN comes from a score."""
    if np.isnan(array := totals.numpy(force=True)).any():
        raise MarlkitError(NAN_SCORE)
    return array


def _first_best(scores: Tensor, masks: Tensor) -> Tensor:
    """One-hot. A legal action may score −∞, so hiding the others behind that is not enough."""
    is_best = masks & (scores >= scores.where(masks, -torch.inf).amax(-1, keepdim=True))
    return is_best & (is_best.cumsum(-1) == 1)


def check_scores_shape(scores: tuple[int, ...], masks: tuple[int, ...]) -> None:
    if scores != masks:
        raise MarlkitError(
            f"The policy gave scores of shape {list(scores)}, where the agents and actions "
            f"call for {list(masks)}."
        )


@numba.njit(cache=True, nogil=True)
def _choose(scores: Scores, masks: Masks) -> NDArray[np.int32]:
    """From `scores [B,R,A]` and `masks [R,A]` to `[R,B]`. The inner loop vectorises along B."""
    samples, rows, width = scores.shape
    chosen, tops = np.full((rows, samples), NO_ACTION, np.int32), np.empty(samples, scores.dtype)
    any_nan = False
    for row in range(rows):
        is_first = True
        for action in range(width):
            for sample in range(samples if masks[row, action] else 0):
                score = scores[sample, row, action]
                any_nan |= score != score
                is_better = is_first | (score > tops[sample])
                tops[sample] = score if is_better else tops[sample]
                chosen[row, sample] = np.int32(action) if is_better else chosen[row, sample]
            is_first &= not masks[row, action]
    if any_nan:
        raise MarlkitError(NAN_SCORE)
    return chosen


@numba.njit(cache=True, nogil=True)
def _count(chosen: NDArray[np.int32], masks: Masks) -> NDArray[np.float64]:
    counts = np.zeros(masks.shape)
    for row, action in np.ndindex(masks.shape):
        count = 0
        for sample in range(chosen.shape[1] if masks[row, action] else 0):
            count += chosen[row, sample] == action
        counts[row, action] = count
    return counts


def is_legal(actions: Actions, masks: Masks) -> Masks:
    """Whether `masks [...,A]` allow `actions [...]`. An absent agent's must be NO_ACTION."""
    chosen = actions[..., None] == np.arange(masks.shape[-1])
    return np.asarray(np.where(masks.any(-1), (masks & chosen).any(-1), actions == NO_ACTION))


def sampled_actions(logits: Scores, masks: Masks, rng: np.random.Generator) -> Actions:
    """Draw from the softmax over the legal actions, by the Gumbel-max trick."""
    return greedy_actions(logits + rng.gumbel(size=logits.shape), masks)


def epsilon_greedy_actions(
    scores: Scores, masks: Masks, rng: np.random.Generator, epsilon: float
) -> Actions:
    explores = rng.random((*scores.shape[:-1], 1)) < epsilon
    return greedy_actions(np.where(explores, rng.random(scores.shape), scores), masks)
