"""Certificates and attacks at several σ and radii, saved with their plots."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from marlkit.core.errors import MarlkitError
from marlkit.core.files import write_json
from marlkit.core.options import Natural, checked, configure
from marlkit.core.output_directories import create_unique_directory
from marlkit.core.results import Result
from marlkit.envs.name_options import split_name, task_name
from marlkit.envs.opening import Copies, EnvLike
from marlkit.nets.plain import PolicyLike
from marlkit.reports.plots import plot_radii, plot_returns
from marlkit.smoothing.attacker import Threat
from marlkit.smoothing.attacks import Attack, attack
from marlkit.smoothing.certificates import EpisodeCertificate
from marlkit.smoothing.expected_return import ExpectedReturnCertificate
from marlkit.smoothing.paper import PaperEpisode, PaperReturn
from marlkit.smoothing.return_certificate import ReturnCertificate
from marlkit.smoothing.smoothed import SmoothedPolicy

ATTACK_EPISODES = {"return": 3, "expected-return": 32}
"""Of PGD beside each bound, for the kinds of certificate that have bounds."""
RADII_PLOT, RETURNS_PLOT = "radii.png", "returns.png"


@dataclass(frozen=True)
class Findings(Result):
    certificates: Sequence[Any] = field(default_factory=list)
    attacks: Sequence[Attack] = field(default_factory=list)

    def summary(self) -> str:
        """The certificates, each followed by the attacks on the policy that it covers."""
        if not self.certificates:
            return "\n".join(each.summary() for each in self.attacks)
        texts = []
        for certificate in self.certificates:
            attacked = [a for a in self.attacks if a.sigma == certificate.sigma]
            returns = ", ".join(f"{a.mean_return:.2f} at {a.size:g}" for a in attacked)
            texts.append(
                f"Mean return under PGD: {returns}. " * bool(attacked) + certificate.summary()
            )
        return "\n\n".join(texts)

    @property
    def file_name(self) -> str:
        return "certificates.json" if self.certificates else "attacks.json"

    def save(self, folder: Path, env: EnvLike) -> None:
        """Write the JSON file and its plot to `folder`, and delete the replaced file's plot.

        The numbers are written first, so that they survive a failure to draw.
        """
        file = folder / self.file_name
        has_radii = any(isinstance(c, EpisodeCertificate | PaperEpisode) for c in self.certificates)
        plot = folder / (RADII_PLOT if has_radii else RETURNS_PLOT)
        stale = [RADII_PLOT, RETURNS_PLOT] if self.certificates and file.exists() else [plot.name]
        write_json(file, file.stem, {"env": _name_of(env), **self.to_dict()})
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        if has_radii:
            plot_radii(self.certificates, plot)
        else:
            plot_returns(self.certificates, self.attacks, plot)


def smoothing_defaults(kind: str) -> dict[str, Any]:
    """More votes would make a budget worth less."""
    return {"votes": 1} if kind == "expected-return" else {}


def certify_each(
    policies: Sequence[SmoothedPolicy],
    env: EnvLike,
    kind: str,
    output_directory: Path | None = None,
    **options: Any,
) -> Findings:
    """Certify each policy, and then attack it at each radius or budget that has a bound.

    Args:
        policies: One for each σ.
        env: As for `certify`.
        kind: "steps", "return" or "expected-return".
        output_directory: Where to save the results, or after a failure those that are complete.
        options: The certifier's, and `attack_episodes` unless `kind` is "steps".
    """
    episodes = options.pop("attack_episodes", ATTACK_EPISODES.get(kind, 0))
    results = _certify(policies, env, kind, checked("attack_episodes", episodes, Natural), options)
    return _collect(results, env, output_directory)


def certify_steps(policies: Sequence[SmoothedPolicy], env: EnvLike, **options: Any) -> Findings:
    return certify_each(policies, env, "steps", **options)


def _certify(
    policies: Sequence[SmoothedPolicy],
    env: EnvLike,
    kind: str,
    attack_episodes: int,
    options: dict[str, Any],
) -> Iterator[Any]:
    certifier = {"steps": "certify"}.get(kind, f"certify_{kind.replace('-', '_')}")
    certificates = []
    for policy in policies:
        certificates.append(getattr(policy, certifier)(env, **options))
        yield certificates[-1]
    # An attack plays whole episodes of the vote, which neither of these certificates covers.
    if not attack_episodes or "horizon" in options or options.get("method") == "crop":
        return
    for policy, certificate in zip(policies, certificates, strict=True):
        for limit in _list_attack_limits(certificate):
            try:
                yield attack(policy, env, episodes=attack_episodes, **limit, **_shared(options))
            except MarlkitError as error:
                error.add_note(
                    "That was the attack beside the bound: --attack-episodes 0 skips it."
                )
                raise


def _list_attack_limits(certificate: object) -> list[dict[str, Any]]:
    if isinstance(certificate, ExpectedReturnCertificate):
        return [
            {"budget": each} for each in certificate.bounds or certificate.win_rate_bounds or ()
        ]
    radii = list(certificate.bounds) if isinstance(certificate, ReturnCertificate) else []
    if isinstance(certificate, PaperReturn) and certificate.witness:
        radii = [certificate.radius]
    return [{"radius": radius, "same_start": True} for radius in radii]


def _collect(results: Iterable[Any], env: EnvLike, output_directory: Path | None) -> Findings:
    """Compute `results` and save them. An incomplete set never replaces an earlier file."""
    certificates: list[Any] = []
    attacks: list[Attack] = []
    findings = Findings(certificates, attacks)
    try:
        for result in results:
            (attacks if isinstance(result, Attack) else certificates).append(result)
    except BaseException as error:
        if output_directory and (certificates or attacks):
            if (output_directory / findings.file_name).exists():
                output_directory = create_unique_directory(output_directory, "incomplete")
            findings.save(output_directory, env)
            error.add_note(f"The completed results are in {output_directory}.")
        raise
    if output_directory:
        findings.save(output_directory, env)
    return findings


def attack_each(
    policies: Sequence[PolicyLike],
    env: EnvLike,
    methods: Sequence[str],
    limits: Sequence[Mapping[str, Any]],
    output_directory: Path | None = None,
    **options: Any,
) -> Findings:
    """Each policy, by each method, within each of `limits`: a radius, a budget or both.

    `output_directory` is as for `certify_each`.
    """
    for method, limit in product(methods, limits):
        # A mistake in the last attack should not cost the work of the first.
        unset = {"radius": None, "budget": None, "iterations": 1, "draws": 1}
        configure(Threat, {**unset, "method": method, **limit})
    results = (
        attack(policy, env, method=method, **limit, **options)
        for policy, method, limit in product(policies, methods, limits)
    )
    return _collect(results, env, output_directory)


def _name_of(env: EnvLike) -> str | None:
    """As a run spells it, without the cost of opening it."""
    source = env.env if isinstance(env, Copies) else env
    return task_name(*split_name(source)) if isinstance(source, str) else None


def _shared(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in ("seed", "progress") if name in options}
