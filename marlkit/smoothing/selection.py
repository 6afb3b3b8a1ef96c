"""Which agents' votes are significant, with the false discovery rate held."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc

from marlkit.smoothing.bounds import Floats

FLOOR = 0.1
"""What is added to each agent's importance, as a share of the mean, so that any can be selected."""


def p_values(chosen: ArrayLike, rival: ArrayLike) -> Floats:
    """The chance of a count of at least `chosen`, if its action is no likelier than the rival."""
    chosen = np.asarray(chosen, np.float64)
    return np.where(chosen > 0, betainc(chosen, np.add(rival, 1), 0.5), 1.0)


def weights_from(importance: Floats) -> Floats:
    """Positive, with a mean of 1."""
    if not importance.any():
        return np.ones_like(importance)
    return np.asarray((importance / importance.mean() + FLOOR) / (1 + FLOOR))


def select(p: Floats, weights: Floats, alpha: float) -> NDArray[np.bool_]:
    """Weighted Benjamini–Hochberg (Genovese et al., 2006). The weights must not depend on `p`."""
    weighted = np.minimum(p / weights, 1)
    # The procedure then takes them all, and calling it costs as much as 300 samples.
    if (weighted <= alpha).all():
        return np.ones(len(p), np.bool_)
    # Here, since it takes a third of a second to load.
    from scipy.stats import false_discovery_control

    return np.asarray(false_discovery_control(weighted) <= alpha)
