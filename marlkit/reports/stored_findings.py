"""Saved certificates, attacks and evaluations, as single numbers that a table can hold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from marlkit.core.files import damaged, read_json
from marlkit.reports.statistics import Curve
from marlkit.reports.stored_runs import EVALUATION_FILE, EnvIdentity, Score

FINDINGS_FILES = ("certificates.json", "attacks.json", EVALUATION_FILE)
MAX_FILE_BYTES = 256 << 20
CUT_SHORT = "search cut short"
REDO = "redo this certificate: it may have replayed training seeds"
"""Up to release 0.5.0, `certify_expected_return` drew the seeds that learners drew."""

Limit = Literal["episode", "radius", "budget", "evaluation"]
"""What a number is about: one episode, a radius for each agent and step, a total budget, or
unperturbed episodes."""


@dataclass(frozen=True)
class Measure:
    title: str
    kind: Literal["bound", "claim", "observed"]
    """A bound is proved. A claim is the paper's, and is not."""
    is_rate: bool = False


EPISODE_RETURN = Measure("Smoothed return", "observed")
RADIUS = Measure("Certified radius, ideal policy", "bound")
DEPLOYED_RADIUS = Measure("Certified radius, deployed vote", "bound")
PAPER_RADIUS = Measure("Paper's radius", "claim")
PAPER_SEARCH_RADIUS = Measure("Paper's search: radius", "claim")
PAPER_RETURN = Measure("Paper's search: least return", "claim")
RETURN = Measure("Certified return, ideal policy", "bound")
DEPLOYED_RETURN = Measure("Certified return, deployed vote", "bound")
CROP_RETURN = Measure("Certified return, CROP's policy", "bound")
MEAN_RETURN = Measure("Certified mean return", "bound")
WIN_RATE = Measure("Certified win rate", "bound", is_rate=True)
PGD_RETURN = Measure("Return under PGD", "observed")
PGD_WINS = Measure("Wins under PGD", "observed", is_rate=True)
NOISE_RETURN = Measure("Return under random noise", "observed")
NOISE_WINS = Measure("Wins under random noise", "observed", is_rate=True)
GREEDY_RETURN = Measure("Greedy return", "observed")
GREEDY_WINS = Measure("Greedy win rate", "observed", is_rate=True)
MEASURES = (
    *(EPISODE_RETURN, RADIUS, DEPLOYED_RADIUS, PAPER_RADIUS, PAPER_SEARCH_RADIUS, PAPER_RETURN),
    *(RETURN, DEPLOYED_RETURN, CROP_RETURN, MEAN_RETURN, WIN_RATE),
    *(PGD_RETURN, PGD_WINS, NOISE_RETURN, NOISE_WINS, GREEDY_RETURN, GREEDY_WINS),
)
"""In the order of a table's columns."""


@dataclass(frozen=True)
class Finding:
    measure: Measure
    value: float
    limit: Limit
    size: float | None
    """The radius or the budget."""
    sigma: float | None
    condition: str
    """What the number must not be read without."""
    statement: str
    episodes: int
    env_seed: int | None
    settings: dict[str, object]
    """The other arguments that decide `value`. Findings that differ in one are never joined."""
    by_step: Curve | None = None

    @property
    def is_guaranteed(self) -> bool:
        return self.measure.kind == "bound" and REDO not in self.condition


@dataclass(frozen=True, eq=False)
class StoredResult:
    """One certificate, attack or evaluation."""

    findings: list[Finding]
    directory: Path
    directory_name: str
    """Its path as a run's is named."""
    env: EnvIdentity
    policy_checksum: str | None
    predates_checksums: bool
    content: int
    """A hash of its JSON, which copies share."""
    score: Score | None
    """Of an evaluation."""


@dataclass(frozen=True, kw_only=True)
class _Identified:
    policy_checksum: str | msgspec.UnsetType | None = msgspec.UNSET
    env_checksum: str | None = None
    env_seed: int | None = None


@dataclass(frozen=True)
class _Step:
    step: int
    radius: float


@dataclass(frozen=True, kw_only=True)
class _Certificate(_Identified):
    """The files do not name a certificate's class, so this has the fields of them all."""

    sigma: float
    statement: str
    method: str = ""
    samples: int = 1
    votes: int | None = None
    alpha: float | None = None
    beta: float = 0
    decisions: int = 1
    scope: str | None = None
    least_reward: float | None = None
    min_return: float | None = None
    value_limits: tuple[float, float] | None = None
    trusted: tuple[str, ...] = ()
    steps: tuple[_Step, ...] = ()
    episode_return: float | None = None
    radius: float | None = None
    deployed_radius: float | None = None
    preset_radius: float | None = None
    least_return: float | None = None
    horizon: int | None = None
    finished: bool | dict[float, bool] = True
    deployed_finished: dict[float, bool] | None = None
    bounds: dict[float, float] | None = None
    deployed_bounds: dict[float, float] | None = None
    win_rate_bounds: dict[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class _Attack(_Identified):
    method: str
    mean_return: float
    win_rate: float | None
    radius: float | None
    budget: float | None
    sigma: float | None
    agents: tuple[str, ...]
    statement: str
    episodes: int
    votes: int | None = None
    iterations: int | None = None
    draws: int | None = None
    same_start: bool | None = None


@dataclass(frozen=True)
class _File:
    certificates: list[dict[str, Any]] = field(default_factory=list)
    attacks: list[dict[str, Any]] = field(default_factory=list)
    env: str | None = None


def read_results(file: Path, directory_name: str) -> list[StoredResult]:
    """Read one of FINDINGS_FILES, whose directory the report calls `directory_name`."""

    def make_result(
        fields: dict[str, Any], findings: Iterator[Finding], score: Score | None = None
    ) -> StoredResult:
        identity = _convert(fields, _Identified)
        return StoredResult(
            findings=list(findings),
            directory=file.parent,
            directory_name=directory_name,
            env=EnvIdentity(stored.env, identity.env_checksum),
            policy_checksum=identity.policy_checksum or None,
            predates_checksums=identity.policy_checksum is msgspec.UNSET,
            content=hash((stored.env, msgspec.json.encode(fields))),
            score=score,
        )

    plain = read_json(file, file.stem, dict[str, Any], MAX_FILE_BYTES)
    try:
        stored = _convert(plain, _File)
        if file.name == EVALUATION_FILE:
            score, seed = _convert(plain, Score), msgspec.convert(plain.get("seed"), int | None)
            return [make_result(plain, _parse_evaluation(score, seed), score)]
        certificates = [make_result(each, parse_certificate(each)) for each in stored.certificates]
        return certificates + [make_result(each, parse_attack(each)) for each in stored.attacks]
    except msgspec.ValidationError as error:
        raise damaged(file, file.stem, error) from None


def parse_certificate(fields: dict[str, Any]) -> Iterator[Finding]:
    """The findings in any certificate's `to_dict()`."""
    stored = _convert(fields, _Certificate)
    settings: dict[str, object] = {"samples": stored.samples, "alpha": stored.alpha}
    if stored.method != "paper":
        # The default depends on the episode's length, so it differs from seed to seed.
        is_default = math.isclose(stored.beta * stored.decisions, stored.alpha or 0)
        beta = "default" if is_default or not stored.beta else stored.beta
        settings |= {"votes": stored.votes, "beta": beta, "scope": stored.scope}
    make_finding = partial(
        Finding,
        sigma=stored.sigma,
        statement=stored.statement,
        episodes=1,
        env_seed=stored.env_seed,
        settings=settings,
    )

    def of_episode(values: dict[Measure, float | None], condition: str = "") -> Iterator[Finding]:
        by_step = Curve(*np.reshape([(s.step, s.radius) for s in stored.steps], (-1, 2)).T)
        for measure, value in values.items():
            if value is not None:
                curve = by_step if measure is RADIUS else None
                yield make_finding(
                    measure, value, "episode", None, condition=condition, by_step=curve
                )

    def by_radius(
        measure: Measure, bounds: dict[float, float] | None, finished: object
    ) -> Iterator[Finding]:
        for size, bound in (bounds or {}).items():
            notes = [f"within {stored.horizon} steps"]
            notes += [CUT_SHORT] * (isinstance(finished, dict) and not finished.get(size))
            if stored.value_limits:
                notes.append("values from {:g} to {:g}".format(*stored.value_limits))
            yield make_finding(measure, bound, "radius", size, condition=", ".join(notes))

    if stored.method == "paper" and stored.least_return is not None:
        claims = {PAPER_SEARCH_RADIUS: stored.radius, PAPER_RETURN: stored.least_return}
        yield from of_episode(claims, "" if stored.finished else CUT_SHORT)
    elif stored.method == "paper":
        yield from of_episode({PAPER_RADIUS: stored.radius})
    elif stored.steps:
        settings["preset_radius"] = stored.preset_radius
        notes = ["at one step alone"] * ("memory" in stored.trusted)
        notes += [f"not pursued past {stored.preset_radius:g}"] if stored.preset_radius else []
        yield from of_episode({EPISODE_RETURN: stored.episode_return})
        radii = {RADIUS: stored.radius, DEPLOYED_RADIUS: stored.deployed_radius}
        yield from of_episode(radii, ", ".join(notes))
    elif stored.horizon is not None:
        settings |= {"horizon": stored.horizon, "least_reward": _round(stored.least_reward)}
        ideal = CROP_RETURN if stored.method == "crop" else RETURN
        yield from by_radius(ideal, stored.bounds, stored.finished)
        yield from by_radius(DEPLOYED_RETURN, stored.deployed_bounds, stored.deployed_finished)
    else:
        settings |= {"episodes": settings.pop("samples"), "min_return": _round(stored.min_return)}
        condition = REDO * (stored.policy_checksum is msgspec.UNSET)
        for measure, bounds in {
            MEAN_RETURN: stored.bounds,
            WIN_RATE: stored.win_rate_bounds,
        }.items():
            for size, bound in (bounds or {}).items():
                yield make_finding(
                    measure, bound, "budget", size, condition=condition, episodes=stored.samples
                )


def parse_attack(fields: dict[str, Any]) -> Iterator[Finding]:
    """The findings in an attack's `to_dict()`."""
    stored = _convert(fields, _Attack)
    is_pgd, is_smoothed = stored.method == "pgd", stored.sigma is not None
    # None where an argument has no effect, or where release 0.5.0 did not record it.
    arguments = {
        "agents": "+".join(sorted(stored.agents)),
        "attack_episodes": stored.episodes,
        "votes": stored.votes,
        "iterations": stored.iterations if is_pgd else None,
        "draws": stored.draws if is_pgd and is_smoothed else None,
        "same_start": stored.same_start,
    }
    settings: dict[str, object] = {name: x for name, x in arguments.items() if x is not None}
    notes = [f"on {len(stored.agents)} agent{'s' * (len(stored.agents) != 1)}"]
    notes += ["from one start"] * bool(stored.same_start)
    if stored.budget is not None:
        settings["radius"] = stored.radius
        notes += [] if stored.radius is None else [f"up to {stored.radius:g} a step"]
    measures = (PGD_RETURN, PGD_WINS) if is_pgd else (NOISE_RETURN, NOISE_WINS)
    for measure, value in zip(measures, (stored.mean_return, stored.win_rate), strict=True):
        if value is not None:
            yield Finding(
                measure=measure,
                value=value,
                limit="radius" if stored.budget is None else "budget",
                size=stored.radius if stored.budget is None else stored.budget,
                sigma=stored.sigma,
                condition=", ".join(notes),
                statement=stored.statement,
                episodes=stored.episodes,
                env_seed=stored.env_seed,
                settings=settings,
            )


def _parse_evaluation(score: Score, seed: int | None) -> Iterator[Finding]:
    statement = f"The mean return of {score.episodes:,} greedy episodes is {score.mean_return:g}."
    settings: dict[str, object] = {"episodes": score.episodes}
    for measure, value in {GREEDY_RETURN: score.mean_return, GREEDY_WINS: score.win_rate}.items():
        if value is not None:
            yield Finding(
                measure,
                value,
                "evaluation",
                None,
                None,
                "",
                statement,
                score.episodes,
                seed,
                settings,
            )


def _convert[T](plain: object, expected_type: type[T]) -> T:
    # Not strictly, since infinities and the keys of bounds are stored as text.
    return msgspec.convert(plain, expected_type, strict=False)


def _round(value: float | None) -> str:
    return "none" if value is None else f"{value:g}"
