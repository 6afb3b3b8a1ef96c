"""The statistics of Mu et al. (2023), as published. The last two are kept only for comparison."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from marlkit.smoothing.bank import Counts
from marlkit.smoothing.bounds import Floats, lower_bound
from marlkit.smoothing.selection import p_values, select


def goodman_radius(counts: Counts, sigma: float, alpha: float) -> float:
    """Algorithm 1 and Corollary 1, from the `counts [K]` of joint actions or of one agent's."""
    # Here, since it takes a second to load and no other certificate needs it.
    from statsmodels.stats.proportion import multinomial_proportions_confint

    if len(counts) == 1:
        return np.inf
    counts = np.sort(counts)[::-1]
    if 2 * p_values(counts[0], counts[1]) > alpha:
        return 0.0
    intervals = multinomial_proportions_confint(counts, alpha, method="goodman")
    return max(0.0, sigma / 2 * float(ndtri(intervals[0, 0]) - ndtri(intervals[1, 1])))


def corrected_p_values(counts: Counts, importance: Floats) -> Floats:
    """p·IF for `counts [N,A]`, where p tests whether the leading action has a majority."""
    leading = counts.max(-1)
    return p_values(leading, counts.sum(-1) - leading) * importance


def selected_agents(counts: Counts, importance: Floats, alpha: float) -> NDArray[np.bool_]:
    """Algorithm 2. An agent of small importance is selected whatever its counts."""
    return select(corrected_p_values(counts, importance), np.ones(len(counts)), alpha)


def branches(
    counts: Counts, importance: Floats, sigma: float, alpha: float
) -> list[tuple[list[int], float]]:
    """Algorithm 3: the actions that each agent follows, and the radius claimed for them.

    A third action can win inside the radius that is claimed for two.
    """
    results = []
    for own, p in zip(counts, corrected_p_values(counts, importance), strict=True):
        actions = np.argsort(-own, kind="stable")[: 2 if p > alpha else 1]
        actions = actions[own[actions] > 0]
        bound = lower_bound(own[actions].sum(), own.sum(), alpha)
        results.append((actions.tolist(), max(0.0, sigma * float(ndtri(bound)))))
    return results
