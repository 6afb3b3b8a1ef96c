"""What `certify_return` returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from marlkit.core.identity import IdentifiedResult
from marlkit.core.spec import TeamSpec
from marlkit.smoothing.gates import Level
from marlkit.smoothing.terms import (
    Terms,
    conditions,
    deployed_failure,
    describe_perturbation,
    shown,
)
from marlkit.smoothing.tree import Scan
from marlkit.smoothing.witness import Witness, witness_of


@dataclass(frozen=True, kw_only=True)
class ReturnCertificate(IdentifiedResult, Terms):
    """The dicts go by radius: a budget for each agent at each step."""

    bounds: dict[float, float]
    """The ideal policy's least return. It is −∞ where nothing is proved."""
    deployed_bounds: dict[float, float] | None
    """The deployed vote's; None for a policy with memory, and for CROP."""
    finished: dict[float, bool] = field(repr=False)
    """Whether the search ran to its end, so that the bound is the witness's return."""
    deployed_finished: dict[float, bool] | None = field(repr=False)
    witnesses: dict[float, Witness | None] = field(repr=False)
    """None if time ran out before any path was complete."""
    method: str = field(repr=False)
    env_seed: int = field(repr=False)
    horizon: int = field(repr=False)
    least_reward: float | None = field(repr=False)
    value_limits: tuple[float, float] | None = field(repr=False)
    """CROP's."""
    nodes: int = field(repr=False)
    samples_drawn: int = field(repr=False)
    seconds: float = field(repr=False, compare=False)
    statement: str = field(default="", repr=False)

    def bound_at(self, radius: float) -> float:
        """The ideal policy's bound at any radius: that of the next larger one searched."""
        larger = (bound for searched, bound in self.bounds.items() if searched >= radius)
        return max(larger, default=-math.inf)

    def summary(self) -> str:
        text = f"The search took {self.nodes:,} nodes and {self.seconds:.1f} s."
        kinds = {"ideal policy": self.finished, "deployed vote": self.deployed_finished or {}}
        for name, finished in kinds.items():
            if cut := ", ".join(f"{radius:g}" for radius, done in finished.items() if not done):
                text += f" For the {name}, it met a limit at radius {cut}."
        if -math.inf in self.bounds.values():
            text += " Give least_reward, more seconds or a shorter horizon."
        return f"{text}\n{self.statement}"


def return_certificate(
    terms: Terms, task: TeamSpec, scans: Mapping[Level, Scan], **fields: Any
) -> ReturnCertificate:
    ideal, deployed = (
        {level.radius: _sharpened(level, scans) for level in scans if level.deployed == kind}
        for kind in (False, True)
    )
    certificate = ReturnCertificate(
        **vars(terms),
        **fields,
        bounds={radius: scan.bound for radius, scan in ideal.items()},
        deployed_bounds={radius: scan.bound for radius, scan in deployed.items()} or None,
        finished={radius: scan.finished for radius, scan in ideal.items()},
        deployed_finished={radius: scan.finished for radius, scan in deployed.items()} or None,
        witnesses={
            radius: witness_of(task, scan.worst.earned, fields["env_seed"], scan.worst.actions)
            if scan.worst.actions
            else None
            for radius, scan in ideal.items()
        },
    )
    return replace(certificate, statement=_statement(certificate))


def _sharpened(level: Level, scans: Mapping[Level, Scan]) -> Scan:
    """A smaller level's paths are open at this one too, and a larger level's bound holds here."""
    paths = (scan.worst for other, scan in scans.items() if other.is_within(level))
    bound = max(scan.bound for other, scan in scans.items() if level.is_within(other))
    return Scan(min(paths, key=lambda path: path.earned), bound)


def _statement(certificate: ReturnCertificate) -> str:
    name = "the ideal smoothed policy"
    if limits := certificate.value_limits:
        name = f"CROP's smoothed policy, with values from {limits[0]:g} to {limits[1]:g},"
    if earns := _earns(certificate.bounds):
        ideal = (
            f"Except with probability {certificate.alpha:g}, when "
            f"{describe_perturbation(certificate)} at every step, {name} earns "
            f"{earns}, within {certificate.horizon} steps and for environment seed "
            f"{certificate.env_seed} only"
        )
    else:
        ideal = f"No return is certified for {name}"
    vote = f"the deployed vote of {certificate.votes:,}"
    if deployed_failure(certificate) < 1 and (earns := _earns(certificate.deployed_bounds or {})):
        vote += f" earns {earns}, except with probability {deployed_failure(certificate):g}"
    else:
        vote = f"nothing is certified for {vote}"
    return f"{ideal}; {vote} {conditions(certificate)}."


def _earns(bounds: Mapping[float, float]) -> str:
    """Each bound once, with the largest radius that has it."""
    radii = {shown(bound, 6): radius for radius, bound in bounds.items() if math.isfinite(bound)}
    return ", and ".join(
        f"at least {bound} up to an ℓ2 norm of {shown(radius, 6)}"
        for bound, radius in radii.items()
    )
