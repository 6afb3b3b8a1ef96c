"""Sampling that stops once a preset radius is proved."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.core.actions import Actions, Masks, read_totals
from marlkit.core.env import NO_ACTION
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation
from marlkit.smoothing.bank import Bank, Counts
from marlkit.smoothing.bounds import Floats, fewest_samples, log_evidence
from marlkit.smoothing.settings import MAX_SAMPLES, Smoothing

Rows = NDArray[np.int64]


def check_enough_samples(settings: Smoothing, radius: float, steps: int, delta: float) -> None:
    """Refuse a radius, kept up for `steps` remembered steps, that no counts could prove."""
    needed = fewest_samples(radius * math.sqrt(steps) / settings.sigma, delta)
    if needed > settings.samples:
        count = f"at least {needed:,.0f}" if needed <= MAX_SAMPLES else f"over {MAX_SAMPLES:,}"
        over = f" over {steps} remembered steps" if steps > 1 else ""
        raise MarlkitError(
            f"A radius of {radius:g}{over} at sigma={settings.sigma:g} takes {count} samples, and "
            f"there are {settings.samples:,}. Raise samples or sigma."
        )


def count_until_proved(
    count: Callable[[Rows, range], Tensor],
    chunks: list[range],
    masks: Masks,
    margins: Floats,
    delta: float,
    actions: Actions | None = None,
) -> tuple[Counts, Actions]:
    """Sample each row of `masks [B,N,A]` until every agent has an action likelier than Φ(margin).

    `count(rows, chunk)` gives one chunk's counts. The test is of `actions [B,N]`, or else of
    whichever leads, which spends `delta` on each action. It returns the counts, and the actions
    proved `[B,N]`. Where an agent with a choice has none, the row has had every chunk.
    """
    counts, proved = np.zeros(masks.shape, np.int64), np.full(masks.shape[:-1], NO_ACTION)
    unproved = masks.sum(-1) > 1
    for chunk in chunks:
        rows = np.flatnonzero(unproved.any(-1))
        if not len(rows):
            break
        counts[rows] += read_totals(count(rows, chunk)).astype(np.int64)
        tested = counts[rows].argmax(-1) if actions is None else actions[rows]
        agreeing = np.take_along_axis(counts[rows], tested[..., None], -1)[..., 0]
        evidence = log_evidence(agreeing, chunk.stop, margins[rows])
        passed = unproved[rows] & (evidence >= -math.log(delta))
        proved[rows] = np.where(passed, tested, proved[rows])
        unproved[rows] &= ~passed
    return counts, proved


def count_steps(bank: Bank, history: Observation, steps: Rows, chunk: range) -> Tensor:
    """One chunk's counts `[steps,N,A]` at some steps of `history [1,T]`."""
    if bank.memory_bytes:
        counts, _ = bank.count_chunk(history.steps(0, steps[-1] + 1), chunk, None)
        return counts.squeeze(0)[torch.from_numpy(steps)]
    apart = history.map(lambda field: field.transpose(0, 1))
    groups = (apart.rows(steps[group]) for group in bank.groups(len(steps), chunk))
    return torch.cat([bank.count_chunk(group, chunk, None)[0][:, 0] for group in groups])
