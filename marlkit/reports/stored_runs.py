"""Run folders, of any release and in any state, as a report reads them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from marlkit.core.errors import MarlkitError
from marlkit.core.files import read_json, read_tensors
from marlkit.core.identity import compute_weights_checksum
from marlkit.core.options import Finite, Fraction
from marlkit.core.policy_file import POLICY_FILE, PolicyHeader
from marlkit.data.dataset import DataSource
from marlkit.learning.metrics import CLOCKS, METRICS_FILE, read_metrics
from marlkit.learning.run_folder import HARDENING_FILE, RUN_FILE, Run
from marlkit.learning.settings import SETTINGS_FILE, EnvSource, JobKind, Settings
from marlkit.learning.tasks import task_key
from marlkit.reports.statistics import Curve

EVALUATION_FILE = "evaluation.json"
MAX_LOG_BYTES = 1 << 30
MAX_ANCESTORS = 4
UNNAMED = "unnamed"
TEACHER_RETURNED = "teacher_returned"
"""The trait of a hardening that accepted no student."""
SEED_IN_PATH = re.compile(r"(seed[-_= ]?)\d+", re.IGNORECASE)


@dataclass(frozen=True)
class EnvIdentity:
    """An environment's name and the checksum of its definition. None stands for unknown."""

    name: str | None
    checksum: str | None

    def find_match(self, envs: Iterable["EnvIdentity"]) -> "EnvIdentity | None":
        """The one of `envs` that this is: by checksum where both have one, or else by name."""
        for env in sorted(envs, key=lambda env: env.name != self.name):
            has_checksums = self.checksum and env.checksum
            if self.checksum == env.checksum if has_checksums else self.name in (None, env.name):
                return env
        return None


@dataclass(frozen=True)
class Score:
    """What a report needs of an evaluation."""

    episodes: int
    mean_return: Finite
    returns: Annotated[tuple[Finite, ...], Meta(min_length=1)]
    """Or their mean alone, if that is all that was logged."""
    win_rate: Fraction | None = None
    env: str | None = None


@dataclass(frozen=True, eq=False)
class StoredRun:
    folder: Path
    name: str
    """Its path, from the folder that holds all that was asked for."""
    settings: Settings
    envs: tuple[EnvIdentity, ...]
    """Those that it learned in, by name or else by a key that begins with UNNAMED."""
    policy_checksum: str | None
    """Of its final policy. None until it has finished, and if the file cannot be read."""
    traits: dict[str, Any]
    """What tells it from another run of its algorithm, seeds apart."""
    seconds: float | None
    """None until it has finished."""
    curves: dict[str, Curve]
    tasks: tuple[str, ...] = ()
    """The task name of each of `envs`. `credit_results` sets this and `score`."""
    score: Score | None = None

    @property
    def finished(self) -> bool:
        return self.seconds is not None

    @property
    def scored_task(self) -> str:
        """The task of its `score`."""
        return (self.score and self.score.env) or self.tasks[0]

    @property
    def shown_tasks(self) -> tuple[str, ...]:
        # Data may come from a game that the policy is not meant to be played in here.
        if self.settings.job == "pretrain" and self.scored_task not in self.tasks:
            return (self.scored_task,)
        return (*self.tasks, self.scored_task)

    def curve(self, metric: str, task: str) -> Curve | None:
        if self.settings.job == "pretrain":
            return self.curves.get(metric)
        if task not in self.tasks:
            return None
        own = self.curves.get(f"{metric}/{self.tasks.index(task)}")
        return own or (self.curves.get(metric) if len(self.tasks) == 1 else None)

    def last_evaluation(self, task: str) -> Score | None:
        """The one that ended the run, if it took any."""
        returns, wins, rounds = (
            self.curve(name, task) for name in ("greedy_return", "greedy_win_rate", "mean_return")
        )
        if not (self.finished and returns) or (rounds and rounds.x[-1] > returns.x[-1]):
            return None
        mean, episodes = float(returns.y[-1]), self.settings.options.get("evaluation_episodes", 1)
        rate = float(wins.y[-1]) if wins and wins.x[-1] == returns.x[-1] else None
        return Score(episodes, mean, (mean,), rate)


def read_run(folder: Path, name: str) -> StoredRun:
    record = _record(folder)
    rows = record.curve if record else _logged_rows(folder)
    settings = _settings(folder, record)
    if not rows and not record and not settings.seal:
        raise MarlkitError(f"{folder} holds no metrics.")
    return StoredRun(
        folder=folder,
        name=name,
        settings=settings,
        envs=_identify_envs(folder, settings, record),
        policy_checksum=read_policy_checksum(folder / POLICY_FILE) if record else None,
        traits=_traits(folder, settings, MAX_ANCESTORS),
        seconds=record.seconds if record else None,
        curves=_curves(rows),
    )


def read_policy_checksum(file: Path) -> str | None:
    """The `compute_policy_checksum` of the policy in `file`, or None if it cannot be read."""
    with suppress(MarlkitError):
        return compute_weights_checksum(read_tensors(file, "policy", dict[str, Any])[1])
    return None


def without_seeds(path: object) -> str:
    return SEED_IN_PATH.sub(r"\1*", str(path))


def _record(folder: Path) -> Run | None:
    file = folder / RUN_FILE
    return read_json(file, "run", Run, MAX_LOG_BYTES) if file.is_file() else None


def _logged_rows(folder: Path) -> list[dict[str, float]]:
    file = folder / METRICS_FILE
    if file.stat().st_size > MAX_LOG_BYTES:
        raise MarlkitError(f"{file} is larger than {MAX_LOG_BYTES >> 20} MiB.")
    # The last line may be half written.
    return read_metrics(folder, file.read_bytes().count(b"\n"))[0]


def _settings(folder: Path, record: Run | None) -> Settings:
    if (folder / SETTINGS_FILE).is_file():
        return read_json(folder / SETTINGS_FILE, "settings", Settings)
    if record is None:
        return Settings(job="train", algorithm="unknown", versions={})
    job: JobKind = "pretrain" if record.curve and "updates" in record.curve[0] else "train"
    return Settings(
        job="harden" if record.algorithm == "harden" else job,
        algorithm=record.algorithm,
        envs=(EnvSource(record.env),),
        seed=record.seed,
        options=record.options,
        versions={},
    )


def _identify_envs(folder: Path, settings: Settings, record: Run | None) -> tuple[EnvIdentity, ...]:
    names = [env.name for env in settings.envs] or [_env_of(data) for data in settings.data]
    first, *others = names or [None]
    first = first or (record.env if record else None) or _task_of_policy(folder)
    keys = (name or f"{UNNAMED}-{settings.sizes}-{n}" for n, name in enumerate(others, 2))
    checksums = (env.checksum for env in settings.envs)
    return tuple(starmap(EnvIdentity, zip_longest([first, *keys], checksums)))


def _env_of(data: DataSource | None) -> str | None:
    if data is None or data.env:
        return data.env if data else None
    with suppress(MarlkitError):
        manifest = read_json(Path(data.path, "dataset.json"), "dataset", dict[str, Any])
        return str(manifest.get("env") or "") or None
    return None


def _task_of_policy(folder: Path) -> str:
    with suppress(MarlkitError):
        header, _ = read_tensors(folder / POLICY_FILE, "policy", PolicyHeader)
        return task_key(header.env, header.task)
    return UNNAMED


def _traits(folder: Path, settings: Settings, ancestors: int) -> dict[str, Any]:
    """Paths are `Path`s, so that a label can leave out what they share."""
    traits: dict[str, Any] = {}
    if settings.data:
        paths = (data.path if data else "unsaved" for data in settings.data)
        traits["data"] = Path(without_seeds(" + ".join(paths)))
    if settings.job == "finetune" or settings.policy:
        traits |= _start(folder, settings, ancestors)
    if (folder / HARDENING_FILE).is_file():
        hardening = read_json(folder / HARDENING_FILE, "hardening", dict[str, Any])
        traits |= {} if hardening.get("accepted", True) else {TEACHER_RETURNED: True}
    traits["tasks"] = " + ".join(env.name or UNNAMED for env in settings.envs)
    traits["room"] = " + ".join(name or UNNAMED for name in settings.room)
    # Where a run was computed makes it no other experiment.
    return traits | {name: value for name, value in settings.options.items() if name != "device"}


def _start(folder: Path, settings: Settings, ancestors: int) -> dict[str, Any]:
    """Each seed may start from a policy of its own, so what counts is how that was learned."""
    file, is_taught = Path(settings.policy or "unsaved"), settings.job == "harden"
    role = "teacher" if is_taught else "start"
    if settings.policy and ancestors and file.parent.resolve() != folder.resolve():
        with suppress(MarlkitError):
            parent = read_json(file.with_name(SETTINGS_FILE), "settings", Settings)
            # Fine-tuning keeps the algorithm, which its label has already.
            traits: dict[str, Any] = {"algorithm": parent.algorithm} if is_taught else {}
            traits |= {"job": parent.job, **_traits(file.parent, parent, ancestors - 1)}
            return {f"{role}.{name}": each for name, each in (traits | {"file": file.stem}).items()}
    return {role: Path(without_seeds(file))}


def _curves(rows: Sequence[Mapping[str, float]]) -> dict[str, Curve]:
    points = defaultdict(list)
    for row in rows:
        for clock in row.keys() & CLOCKS:
            for metric in row.keys() - CLOCKS:
                points[metric].append((row[clock], row[metric]))
    return {metric: Curve(*np.array(points[metric], float).T) for metric in sorted(points)}
