"""Statistics over seeds, after Agarwal et al. (2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import bootstrap, trim_mean

Floats = NDArray[np.float64]

RESAMPLES, BAND_RESAMPLES = 10_000, 1000
CURVE_POINTS = 80


@dataclass(frozen=True)
class Curve:
    x: Floats
    y: Floats

    def thinned(self) -> "Curve":
        """Neighbouring points are averaged, until at most CURVE_POINTS are left."""
        bins = np.arange(len(self.x)) * min(CURVE_POINTS, len(self.x)) // len(self.x)
        return Curve(*(np.bincount(bins, each) / np.bincount(bins) for each in (self.x, self.y)))

    def at(self, x: Floats) -> Floats:
        return np.interp(x, self.x, self.y)

    def first_reaching(self, level: float) -> float:
        """Infinite if it never does."""
        return float(self.x[self.y >= level].min(initial=math.inf))


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Band:
    x: Floats
    middle: Floats
    interval: Floats | None
    """[2,points]"""


def estimate(*strata: ArrayLike) -> Estimate:
    """The interquartile mean of all scores. Each stratum is a task, with a score for each seed."""
    value, interval = _bootstrapped([np.asarray(each, float) for each in strata], RESAMPLES)
    return Estimate(float(value), None if interval is None else tuple(interval.tolist()))


def band(curves: Sequence[Curve]) -> Band | None:
    """The interquartile mean of the curves, over the stretch that all of them cover."""
    curves = [curve.thinned() for curve in curves]
    first, last = max(each.x[0] for each in curves), min(each.x[-1] for each in curves)
    if first > last:
        return None
    x = np.linspace(first, last, max(np.sum(each.x <= last) for each in curves))
    x = curves[0].x if len(curves) == 1 else x
    return Band(x, *_bootstrapped([np.stack([each.at(x) for each in curves], -1)], BAND_RESAMPLES))


def _bootstrapped(strata: Sequence[Floats], resamples: int) -> tuple[Floats, Floats | None]:
    """Each stratum `[...,seeds]` is resampled on its own. One seed gives no interval."""
    value = _interquartile_mean(*strata)
    if min(each.shape[-1] for each in strata) < 2:
        return value, None
    result = bootstrap(
        strata,
        _interquartile_mean,
        n_resamples=resamples,
        batch=BAND_RESAMPLES,
        axis=-1,
        method="percentile",
        random_state=np.random.default_rng(0),
    )
    return value, np.array(result.confidence_interval)


def _interquartile_mean(*strata: Floats, axis: int = -1) -> Floats:
    return np.asarray(trim_mean(np.concatenate(strata, axis), 0.25, axis=axis))
