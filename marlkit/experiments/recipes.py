"""Functions for `Job`s. Each fills its folder as a report expects, and returns its figures."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from marlkit.core.algorithm import Algorithm
from marlkit.core.files import write_json
from marlkit.core.identity import compute_policy_checksum
from marlkit.core.policy import Policy
from marlkit.data.loading import load_dataset
from marlkit.data.policies import load_policy
from marlkit.envs.opening import Copies, EnvLike
from marlkit.experiments import hardening
from marlkit.experiments.hardening_report import Hardening
from marlkit.learning import playing, training
from marlkit.learning.checksums import read_env_label
from marlkit.reports import robustness
from marlkit.reports.stored_runs import EVALUATION_FILE
from marlkit.smoothing.smoothed import SmoothedPolicy

EPISODES = 32
SMOOTHING = ("samples", "votes", "alpha", "beta", "scope", "device")
BULKY = ("returns", "steps", "witness", "witnesses", "statement")
"""These are in the job's files, and stay out of its result."""

Figures = dict[str, Any]
NamedEnv = str | Copies
Envs = NamedEnv | Sequence[NamedEnv]
Learner = str | type[Algorithm]


def train(
    folder: Path,
    algorithm: Learner,
    env: Envs,
    seed: int,
    episodes: int = EPISODES,
    **options: Any,
) -> Figures:
    policy = training.train(algorithm, env, seed=seed, out=folder, resume=True, **options)
    return _evaluated(folder, policy, env, seed, episodes)


def pretrain(
    folder: Path,
    algorithm: Learner,
    data: Path | Sequence[Path],
    env: Envs | None,
    seed: int,
    episodes: int = EPISODES,
    **options: Any,
) -> Figures:
    """The policy is evaluated in `env`, if there is one. A single dataset is taken to be of it."""
    if isinstance(data, Path):
        datasets = [load_dataset(data, env=env if isinstance(env, str | Copies) else None)]
    else:
        datasets = [load_dataset(each) for each in data]
    policy = training.pretrain(algorithm, datasets, seed=seed, out=folder, resume=True, **options)
    return {} if env is None else _evaluated(folder, policy, env, seed, episodes)


def finetune(
    folder: Path, policy: Path, env: Envs, seed: int, episodes: int = EPISODES, **options: Any
) -> Figures:
    start = load_policy(policy)
    tuned = training.finetune(start, env, seed=seed, out=folder, resume=True, **options)
    return _evaluated(folder, tuned, env, seed, episodes)


def harden(
    folder: Path, policy: Path, env: NamedEnv, sigma: float, seed: int, **options: Any
) -> Figures:
    teacher = load_policy(policy, env=env)
    with warnings.catch_warnings():
        # The result says it.
        warnings.filterwarnings("ignore", "Hardening returned the teacher")
        student = hardening.harden(teacher, env, sigma, seed, out=folder, overwrite=True, **options)
    report: Hardening = student.report
    return _evaluated(folder, student, env, seed, EPISODES) | report.to_dict()


def certify(
    folder: Path,
    policy: Path,
    env: NamedEnv,
    sigma: float,
    seed: int,
    algorithm: type[Algorithm] | None = None,
    **options: Any,
) -> Figures:
    """The certificate's fields, and its `attacks`. `seed` is that of the episodes and the noise."""
    loaded = load_policy(policy, algorithm, env=env)
    found = findings(loaded, env, sigma, seed, output_directory=folder, **options)
    attacks = [_figures(a.to_dict()) | {"worst_return": min(a.returns)} for a in found.attacks]
    return _figures(found.certificates[0].to_dict()) | {"attacks": attacks}


def findings(
    policy: Any, env: EnvLike, sigma: float, seed: int, kind: str = "steps", **options: Any
) -> robustness.Findings:
    settings = robustness.smoothing_defaults(kind)
    settings |= {name: options.pop(name) for name in SMOOTHING if name in options}
    smoothed = SmoothedPolicy(policy, sigma, seed=seed, **settings)
    return robustness.certify_each([smoothed], env, kind, seed=seed, **options)


def evaluate(folder: Path, env: Envs, seed: int, episodes: int = EPISODES) -> Figures:
    """For a function of your own, once it has finished a run in `folder`."""
    return _evaluated(folder, load_policy(folder), env, seed, episodes)


def _evaluated(folder: Path, policy: Policy, envs: Envs, seed: int, episodes: int) -> Figures:
    """With several environments, the first one's figures also stand at the top."""
    envs = [envs] if isinstance(envs, str | Copies) else envs
    tasks = [
        playing.evaluate(policy, env, episodes, seed).to_dict()
        | {"env": env.env if isinstance(env, Copies) else env, "seed": seed}
        for env in envs
    ]
    checksums = {
        "policy_checksum": compute_policy_checksum(policy),
        "env_checksum": read_env_label(envs[0]).checksum,
    }
    write_json(folder / EVALUATION_FILE, "evaluation", tasks[0] | checksums)
    return _figures(tasks[0]) | ({"tasks": list(map(_figures, tasks))} if tasks[1:] else {})


def _figures(fields: Mapping[str, Any]) -> Figures:
    return {name: value for name, value in fields.items() if name not in BULKY}
