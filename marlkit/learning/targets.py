"""The mathematics that losses share, as pure functions."""

import torch
from torch import Tensor

from marlkit.core.batch import Batch


def lambda_returns(batch: Batch, values: Tensor, gamma: float, lam: float | Tensor) -> Tensor:
    """The TD(λ) target `[B,T]` of each step, from `values [B,T]`. Less `values`, it is GAE.

    A time-out bootstraps from the final observation's value, and a termination from 0. A `lam`
    of shape `[B,T]` says how far to look past the value in the same row.
    """
    values = values.detach()
    lams = torch.as_tensor(lam, dtype=values.dtype, device=values.device).expand_as(values)
    next_lams, next_values = lams.roll(-1, 1), values.roll(-1, 1)
    played = batch.played.clone()
    played[:, -1] = False
    goes_on = played & ~batch.terminal
    # Each target is `known + weight · the next one`. Doubling the span solves that in log T turns.
    # A value that no target rests on may be infinite, so it must not enter even with a weight of 0.
    known = batch.rewards.where(played, 0)
    known += (gamma * next_values * (1 - next_lams * played.roll(-1, 1))).where(goes_on, 0)
    weights = (gamma * next_lams).where(goes_on, 0)
    for span in (1 << turn for turn in range((values.shape[1] - 1).bit_length())):
        known = known.addcmul(weights, known.roll(-span, 1))
        weights = weights * weights.roll(-span, 1)
    return known.where(played, values)


def masked_mean(values: Tensor, where: Tensor) -> Tensor:
    """The mean of `values` where `where` holds; 0 if that is nowhere."""
    return torch.where(where, values, 0).sum() / where.sum().clamp(min=1)


def legal_log_softmax(logits: Tensor, mask: Tensor) -> Tensor:
    """Log-probabilities `[...,A]` over the legal actions. Finite even where none is legal."""
    legal = torch.where(mask, logits, -1e30)
    # With actions first, torch vectorises over rows and not over the short axis: 5 times as fast.
    return legal.movedim(-1, 0).log_softmax(0).movedim(0, -1)


def take(values: Tensor, actions: Tensor) -> Tensor:
    """The entries of `values [...,A]` at `actions [...]`, and 0 at NO_ACTION."""
    taken = values.gather(-1, actions.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return torch.where(actions >= 0, taken, 0)
