"""The comparison of a hardened student with its teacher, and the report of it."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import sem, t

from marlkit.core.env import ABORTED
from marlkit.core.errors import MarlkitError
from marlkit.core.results import Result
from marlkit.learning.rollout import Outcomes
from marlkit.smoothing.bounds import Floats

ROUNDING_TOLERANCE = 1e-9
"""Relative. The same rewards in another order can sum to another float."""


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    """Mean returns on the same environment seeds."""

    teacher_return: float
    """Greedy, without noise."""
    hardened_return: float
    """Of the student's vote, also if the student was rejected."""
    unsmoothed_return: float = field(repr=False)
    """Of the student, greedy and without noise."""
    random_return: float = field(repr=False)
    standard_error: float = field(repr=False)
    """Of `teacher_return - hardened_return`."""
    loss_bound: float = field(repr=False)
    """An upper confidence bound on the student's loss of mean return, smoothed or unsmoothed."""
    required_return_loss: float
    """The least `max_return_loss` that accepts the student; infinite if none does."""
    episodes: int = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Hardening(Comparison):
    """The accepted student, or else the one with the least `loss_bound`, against its teacher."""

    sigma: float
    max_return_loss: float = field(repr=False)
    accepted: bool
    """Whether `harden` returned the student. If not, it returned the teacher."""
    kept: bool
    """Whether the student lost no return, so that `max_return_loss=0` accepts it."""
    teacher_radius: float | None
    """Of one episode at `sigma`; None if it could not be certified."""
    hardened_radius: float | None
    practised: bool = field(repr=False)
    """False if the student was only distilled."""

    def summary(self) -> str:
        """Describe which policy was returned, and the student's return and radius."""
        teacher_radius, student_radius = (
            "not certifiable" if radius is None else f"{radius:.3g}"
            for radius in (self.teacher_radius, self.hardened_radius)
        )
        figures = (
            f"earns {self.hardened_return:.2f} when smoothed at σ={self.sigma:g} and "
            f"{self.unsmoothed_return:.2f} unsmoothed, against the teacher's "
            f"{self.teacher_return:.2f} and random play's {self.random_return:.2f} over "
            f"{self.episodes:,} episodes. Its radius in one episode is {student_radius}, and the "
            f"teacher's is {teacher_radius}."
        )
        if self.kept:
            return f"Hardening kept the return: the student {figures}"
        loss = f"It may lose up to {self.loss_bound:.3g} of mean return"
        limit = f"max_return_loss={self.max_return_loss:g}"
        if self.accepted:
            return f"Hardening returned the student, which {figures} {loss}, within {limit}."
        if math.isfinite(self.required_return_loss):
            required = math.ceil(self.required_return_loss * 1000) / 1000
            advice = f"max_return_loss={required} (--max-return-loss {required}) accepts that"
        else:
            advice = "no max_return_loss accepts that, since the teacher does not beat random play"
        if self.teacher_return <= min(self.hardened_return, self.unsmoothed_return):
            alternative = "More episodes may show that there is no loss."
        else:
            alternative = "A smaller sigma, more steps or net='gru' may reduce the loss."
        return (
            f"Hardening returned the teacher unchanged, since no student is within {limit}. "
            f"The best student {figures} {loss}: {advice}. {alternative}"
        )


def compare_returns(
    teacher: Outcomes, random: Outcomes, vote: Outcomes, unsmoothed: Outcomes, alpha: float
) -> Comparison:
    """Bound a student's loss of mean return by a one-sided paired t-test.

    The student has the burden of proof, so sampling error counts against it. Where nothing
    varies between episodes, the bound is the exact difference.

    Args:
        teacher: The teacher's episodes. All four have the same seeds in the same order.
        random: Those of uniformly random legal actions.
        vote: Those of the smoothed student.
        unsmoothed: Those of the student without noise.
        alpha: The probability that the larger of the student's two losses exceeds `loss_bound`.

    Returns:
        The comparison on the seeds of which no episode was aborted.
    """
    plays = teacher, random, vote, unsmoothed
    is_complete = np.all([play.won != ABORTED for play in plays], axis=0)
    if is_complete.mean() < 0.5:
        raise MarlkitError(
            f"The environment aborted episodes of {(~is_complete).sum()} of {len(is_complete)} "
            "seeds, so the student's return cannot be compared with the teacher's."
        )
    expected, random_returns, *student_returns = (play.returns[is_complete] for play in plays)
    losses = [_subtract_returns(expected, returns) for returns in student_returns]
    quantile = t.isf(alpha, len(expected) - 1)
    loss_bound = max(float(loss.mean() + quantile * sem(loss)) for loss in losses)
    gain = float(_subtract_returns(expected, random_returns).mean())
    loss_fraction = loss_bound / gain if gain > 0 else math.inf
    return Comparison(
        teacher_return=float(expected.mean()),
        hardened_return=float(student_returns[0].mean()),
        unsmoothed_return=float(student_returns[1].mean()),
        random_return=float(random_returns.mean()),
        standard_error=float(sem(losses[0])),
        loss_bound=loss_bound,
        required_return_loss=loss_fraction if loss_bound > 0 else 0.0,
        episodes=len(expected),
    )


def _subtract_returns(first: Floats, second: Floats) -> Floats:
    is_equal = np.isclose(first, second, rtol=ROUNDING_TOLERANCE, atol=1e-12)
    return np.where(is_equal, 0.0, first - second)
