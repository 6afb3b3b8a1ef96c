"""The settings of a smoothed policy."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from marlkit.core.options import Seed

Scope = Literal["history", "step"]
Sigma = Annotated[float, Meta(ge=1e-12, le=1e12)]
Radius = Annotated[float, Meta(ge=0, le=1e12)]
FailureProbability = Annotated[float, Meta(ge=1e-30, lt=1)]
"""Far below the lower limit, SciPy's beta quantiles are NaN."""

MAX_SAMPLES = 100_000_000


@dataclass(frozen=True, kw_only=True)
class Smoothing:
    sigma: Sigma
    samples: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
    votes: Annotated[int, Meta(ge=1, le=1_000_000)]
    alpha: FailureProbability
    beta: FailureProbability | None
    scope: Scope
    seed: Seed | None
