"""What counts of noisy votes, and noisy episodes, prove."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, betainccinv, betaincinv, betaln, log_ndtr, ndtr, ndtri

Floats = NDArray[np.float64]


def lower_bound(count: ArrayLike, samples: int, delta: float) -> Floats:
    """One-sided Clopper–Pearson: the probability is below this with chance at most `delta`."""
    count = np.asarray(count, np.float64)
    return np.where(count > 0, betaincinv(count, samples - count + 1, delta), 0.0)


def upper_bound(count: ArrayLike, samples: int, delta: float) -> Floats:
    count = np.asarray(count, np.float64)
    return np.where(count < samples, betainccinv(count + 1, samples - count, delta), 1.0)


def ideal_radius(
    chosen: ArrayLike, rival: ArrayLike, samples: int, sigma: float, delta: float
) -> Floats:
    """Within this, the action with count `chosen` stays the most probable (Cohen et al., 2019).

    `rival` is the largest count of any other action. Each of the two bounds may fail with
    chance `delta`.
    """
    margin = ndtri(lower_bound(chosen, samples, delta)) - ndtri(upper_bound(rival, samples, delta))
    return np.asarray(np.maximum(sigma / 2 * margin, 0.0))


def majority_margin(votes: int, beta: float) -> float:
    """Φ⁻¹(q), where an action of probability q misses a majority of `votes` with chance `beta`."""
    needed = votes // 2 + 1
    # By symmetry from the lower tail, where a tiny beta loses no precision.
    return -float(ndtri(betaincinv(votes - needed + 1, needed, beta)))


def deployed_radius(
    chosen: ArrayLike, samples: int, sigma: float, delta: float, votes: int, beta: float
) -> Floats:
    """Within this, a fresh vote picks another action with chance at most `beta`."""
    margin = ndtri(lower_bound(chosen, samples, delta)) - majority_margin(votes, beta)
    return np.asarray(np.maximum(sigma * margin, 0.0))


def stays_closed(lead: Floats, rival: Floats, votes: int, chance: float) -> NDArray[np.bool_]:
    """Whether a rival of probability Φ(`rival`) matches one of Φ(`lead`) with at most `chance`.

    It is Chernoff's bound on the difference of their counts in `votes` votes.
    """
    # This is 1 − (√p − √q)², in a form that keeps its precision near 0.
    base = ndtr(-lead) - ndtr(rival) + 2 * np.sqrt(ndtr(lead) * ndtr(rival))
    return np.asarray((lead > rival) & (np.minimum(base, 1) ** votes <= chance))


def closing_margin(votes: int, chance: float) -> float:
    """The least `lead` for which `stays_closed(lead, -lead, votes, chance)` holds."""
    # There, 2√(p(1−p)) is the votes-th root of the chance.
    square = chance ** (2 / votes)
    return -float(ndtri(square / (2 + 2 * math.sqrt(1 - square))))


def log_evidence(agreeing: ArrayLike, samples: int, margin: ArrayLike) -> Floats:
    """The log of the likelihood ratio against p ≤ Φ(`margin`), averaged over all larger p.

    If p is that small, this ever reaches log(1/δ) with chance at most δ (Ville's inequality).
    """
    hits, margin = np.asarray(agreeing, np.float64), np.asarray(margin, np.float64)
    misses = samples - hits
    null = hits * log_ndtr(margin) + (misses + 1) * log_ndtr(-margin)
    # A tail that underflows is no evidence, and neither is NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        tail = np.log(betainc(misses + 1, hits + 1, ndtr(-margin)))
        return np.asarray(betaln(hits + 1, misses + 1) + tail - null)


def fewest_samples(margin: float, delta: float) -> float:
    """How many unanimous samples it takes for `lower_bound` to reach Φ(`margin`)."""
    with np.errstate(divide="ignore", over="ignore"):
        return float(np.ceil(np.log(delta) / -np.abs(log_ndtr(margin))))


def win_rate_bound(wins: int, episodes: int, alpha: float, shift: float) -> float:
    """The least win rate when the noise's mean moves by `shift` standard deviations in all."""
    return float(ndtr(ndtri(lower_bound(wins, episodes, alpha)) - shift))


def mean_return_bound(returns: ArrayLike, floor: float, alpha: float, shift: float) -> float:
    """The same for the mean (Kumar et al., 2022), from the Dvoretzky–Kiefer–Wolfowitz band."""
    levels = np.sort(returns)
    count = len(levels)
    reaching = np.arange(count, 0, -1) / count - math.sqrt(math.log(1 / alpha) / (2 * count))
    chances = ndtr(ndtri(np.maximum(reaching, 0)) - shift)
    # As a weighted mean, since a difference from a huge floor could overflow.
    return float(np.r_[floor, levels] @ -np.diff(chances, prepend=1, append=0))
