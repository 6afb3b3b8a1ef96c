"""The options of a grid: checked, spread into combinations, and named."""

import hashlib
import inspect
import math
import re
from collections.abc import Mapping, Sized
from contextlib import suppress
from itertools import product
from typing import Any, Literal, NoReturn, get_type_hints

import numpy as np

from marlkit.core.algorithm import Algorithm
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Natural, checked, configure, option_names, refuse_unknown_options
from marlkit.experiments import recipes
from marlkit.experiments.job import NOT_SETTINGS, check_job_count
from marlkit.learning.options import LearningJob, list_configs, with_preset
from marlkit.reports.robustness import ATTACK_EPISODES
from marlkit.smoothing.expected_return import Trial
from marlkit.smoothing.least_return import Search
from marlkit.smoothing.settings import Radius, Smoothing
from marlkit.smoothing.smoothed import SmoothedPolicy

Options = dict[str, Any]

LISTS = ("radii", "budgets", "value_limits", "reward_scales")
"""Options for which a list is one value, and no axis."""
CERTIFIERS: dict[str, Any] = {
    "steps": SmoothedPolicy.certify,
    "return": SmoothedPolicy.certify_return,
    "expected-return": SmoothedPolicy.certify_expected_return,
}
MAX_LABEL = 120


def listed(given: Any) -> list[Any]:
    """One value or several, as a list."""
    if not isinstance(given, list | tuple | range | np.ndarray):
        return [given]
    check_job_count(len(given))
    return list(given)


def combinations(options: Mapping[str, Any], types: Mapping[str, Any]) -> list[Options]:
    """In the options' own types, so that 1e-3 and "0.001" name one folder."""
    given = sorted(options.items())
    axes = {name: [value] if name in LISTS else listed(value) for name, value in given}
    check_sizes(*axes.values())
    for name, values in axes.items():
        if not values:
            raise MarlkitError(f"{name} has no values.")
        axes[name] = [checked(name, value, types[name]) for value in values]
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def check_sizes(*axes: Sized) -> None:
    check_job_count(math.prod(map(len, axes)))


def learning_types(kind: type[Algorithm], job: LearningJob) -> dict[str, Any]:
    """Of the options that `kind` takes in `job`."""
    return _types(*list_configs(kind, job)) | ({"preset": str | None} if kind.presets else {})


def learning_combinations(
    kind: type[Algorithm], job: LearningJob, options: Mapping[str, Any]
) -> list[Options]:
    """Of those `options` that apply."""
    types = learning_types(kind, job)
    found = combinations({name: options[name] for name in options if name in types}, types)
    for each, part in product(found, list_configs(kind, job)):
        configure(part, with_preset(kind, each, job))
    return found


def _types(*configs: type[Any]) -> dict[str, Any]:
    hints = [(config, get_type_hints(config, include_extras=True)) for config in configs]
    return {name: own[name] for config, own in hints for name in option_names(config)}


def certifying_combinations(options: Mapping[str, Any]) -> list[Options]:
    """Each kind gets those of the options that it takes."""
    types = _types(Smoothing, Search, Trial) | {"radius": Radius | None, "attack_episodes": Natural}
    kinds = [
        checked("kind", kind, Literal["steps", "return", "expected-return"])
        for kind in listed(options.get("kind", "steps"))
    ]
    supported = ["kind", *(name for kind in kinds for name in _takes(kind))]
    for name in options:
        owners = [kind for kind in CERTIFIERS if name in _takes(kind)]
        if owners and name not in supported:
            raise MarlkitError(
                f"The option {name!r} does not apply to certificates of kind {', '.join(kinds)}. "
                f"Add --certify {owners[0]} (kind={owners[0]!r})."
            )
    refuse_unknown_options(options, supported)
    found = []
    for kind in kinds:
        own = {name: options[name] for name in options if name in _takes(kind)}
        found += [each | {"kind": kind} for each in combinations(own, types)]
    for each in found:
        # Certifiers check their arguments before they open the environment.
        with suppress(_CheckedError):
            recipes.findings(abs, _no_environment, 1.0, 0, **each)
    return found


def _takes(kind: str) -> list[str]:
    own = set(inspect.signature(CERTIFIERS[kind]).parameters)
    own -= {"self", "env", "seed", "progress"}
    return [*recipes.SMOOTHING, *own, *["attack_episodes"] * (kind in ATTACK_EPISODES)]


class _CheckedError(Exception):
    pass


def _no_environment() -> NoReturn:
    raise _CheckedError


def label(options: Mapping[str, Any]) -> str:
    """Depends on nothing else in the grid, so that a larger grid finds the same folders."""
    return ",".join(f"{name}={options[name]}" for name in sorted(options.keys() - NOT_SETTINGS))


def folder_name(text: str) -> str:
    """A checksum stands for whatever a portable name cannot hold, but for slashes."""
    plain = text.replace("/", "-")
    name = re.sub(r"[^A-Za-z0-9_=,.+-]+", "-", plain)[:MAX_LABEL].strip("-.")
    if name == plain:
        return name
    return f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
