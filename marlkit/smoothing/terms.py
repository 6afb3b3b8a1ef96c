"""The conditions under which a certificate holds, as fields and in words."""

import math
from dataclasses import dataclass, field, replace
from decimal import ROUND_FLOOR, Context

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marlkit.core.policy import Policy
from marlkit.core.results import Result
from marlkit.smoothing.bounds import fewest_samples
from marlkit.smoothing.settings import Scope, Smoothing

HIDDEN_NOISE = "that the attacker does not observe past noise"
"""Voters with memory reuse their past noise, so knowing it predicts their next vote."""


@dataclass(frozen=True, kw_only=True)
class Terms(Result):
    norm: str = field(default="l2", repr=False)
    scope: Scope = field(repr=False)
    sigma: float
    samples: int
    votes: int = field(repr=False)
    alpha: float
    """The chance that any radius in the certificate is too large."""
    beta: float = field(repr=False)
    """The chance that one deployed vote strays, inside its radius."""
    decisions: int = field(repr=False)
    """How many radii share `alpha`."""
    seed: int | None = field(repr=False)
    """Of the noise."""
    window: int | None = field(repr=False)
    """How many of the latest observations a radius covers; None for all of them."""
    perturbed: tuple[str, ...] = field(repr=False)
    trusted: tuple[str, ...] = field(repr=False)

    def remembered(self, steps: ArrayLike) -> NDArray[np.int64]:
        """Over how many observations a budget is spread at `steps`, which count from 1."""
        return np.asarray(steps if self.window is None else np.minimum(steps, self.window))


def terms_for(settings: Smoothing, policy: Policy, decisions: int) -> Terms:
    holds_memory = settings.scope == "step" and policy.window != 1
    memory_assumptions = [] if policy.window == 1 else ["memory" if holds_memory else HIDDEN_NOISE]
    return Terms(
        scope=settings.scope,
        sigma=settings.sigma,
        samples=settings.samples,
        votes=settings.votes,
        alpha=settings.alpha,
        beta=settings.beta or settings.alpha / decisions,
        decisions=decisions,
        seed=settings.seed,
        window=1 if holds_memory else policy.window,
        perturbed=("observation", "copy of the state")[: 1 + policy.reads_state],
        trusted=("action masks", "rewards", "executed actions", *memory_assumptions),
    )


def statement(terms: Terms, outcome: str, when: str, radius: float, deployed: float) -> str:
    """One sentence that says what is guaranteed, and of which policy."""
    vote = f"the deployed vote of {terms.votes:,}"
    if deployed > 0 and deployed_failure(terms) < 1:
        vote += f" does so {_below(deployed)}, except with probability {deployed_failure(terms):g}"
    else:
        vote = f"nothing is certified for {vote}"
    if radius > 0:
        ideal = (
            f"Except with probability {terms.alpha:g}, the ideal smoothed policy {outcome} when "
            f"{describe_perturbation(terms)} {when} {_below(radius)}"
        )
    else:
        ideal = "No ℓ2 radius is certified for the ideal smoothed policy"
        if terms.samples < (needed := fewest_samples(0, terms.alpha / (2 * terms.decisions))):
            ideal += f", since any radius at this α takes at least {needed:.0f} samples"
    return f"{ideal}; {vote} {conditions(terms)}."


def describe_perturbation(terms: Terms) -> str:
    """The clause that says what a radius bounds."""
    if len(terms.perturbed) == 1:
        return "each agent's observation is perturbed"
    return (
        "each agent's observation and its copy of the state, which share one radius, are perturbed"
    )


def trusting(terms: Terms, declaration: str) -> Terms:
    return replace(terms, trusted=(*terms.trusted, declaration))


def deployed_failure(terms: Terms) -> float:
    return min(terms.alpha + terms.decisions * terms.beta, 1)


def conditions(terms: Terms, samples: str = "samples") -> str:
    noise = (
        "unseeded noise" if terms.seed is None else f"noise seed {terms.seed}, not for deployment"
    )
    return (
        f"(scope {terms.scope}, σ={terms.sigma:g}, {terms.samples:,} {samples}, "
        f"α={terms.alpha:g}, {noise}; trusting {', '.join(terms.trusted)})"
    )


def _below(radius: float) -> str:
    return "by any amount" if math.isinf(radius) else f"by an ℓ2 norm below {shown(radius)}"


def shown(bound: float, figures: int = 4) -> str:
    """Rounded down, so that the text claims no more than was proved."""
    # Twelve figures first, or a sum that is 0.3 but for its last bit would read 0.2999.
    return f"{float(Context(figures, ROUND_FLOOR).create_decimal(f'{bound:.12g}')):g}"
