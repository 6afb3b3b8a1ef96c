"""A grid of algorithms, tasks, options, seeds and σ, as jobs. All of it is checked here."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from marlkit.core.algorithm import Algorithm, OfflineConfig, find_algorithm
from marlkit.core.errors import MarlkitError
from marlkit.core.options import checked
from marlkit.core.policy_file import Origin
from marlkit.core.registry import ALGORITHMS, plugin_names
from marlkit.data.loading import load_dataset
from marlkit.data.policies import load_policy
from marlkit.envs.name_options import check_stored_name
from marlkit.envs.opening import Copies, open_env
from marlkit.experiments import recipes
from marlkit.experiments.axes import (
    Options,
    check_sizes,
    folder_name,
    label,
    learning_combinations,
    learning_types,
)
from marlkit.experiments.job import Job
from marlkit.experiments.recipes import Learner, NamedEnv
from marlkit.learning.checksums import read_env_label
from marlkit.learning.network_options import TRANSFORMER_OPTIONS, find_unused_network_options
from marlkit.learning.options import LearningJob, check_option_names, list_configs, with_preset

ARGUMENTS = ("algorithms", "envs", "seeds", "data", "policies", "sigmas", "episodes", "workers")
"""Those of `sweep`, as suggestions for a misspelt option."""


@dataclass(frozen=True)
class Task:
    """An environment to learn or play in, a dataset to learn from, or a dataset and its own."""

    env: NamedEnv | None
    data: Path | None = None

    @property
    def env_name(self) -> str | None:
        return str(self.env.env) if isinstance(self.env, Copies) else self.env

    @property
    def job(self) -> LearningJob:
        return "pretrain" if self.data else "train"


@dataclass(frozen=True)
class Cell:
    """One row of a grid, which every seed repeats: a training, or a policy from elsewhere."""

    name: str
    task: Task
    options: Options
    learner: Learner | None = None
    policy: Path | None = None

    def training(self, folder: str, seed: int, episodes: int) -> Job:
        shared = {"algorithm": self.learner, "env": self.task.env, "seed": seed}
        shared |= {"episodes": episodes} | self.options
        if self.task.data is None:
            return Job(folder, recipes.train, **shared)
        return Job(folder, recipes.pretrain, data=self.task.data, **shared)

    def certification(
        self, folder: str, trained: Job | None, sigma: float, seed: int, options: Options
    ) -> Job:
        kind, others = options["kind"], {key: options[key] for key in options.keys() - {"kind"}}
        name = ",".join(filter(None, [f"sigma-{sigma}", kind != "steps" and kind, label(others)]))
        return Job(
            f"{folder}/certified/{folder_name(name)}",
            recipes.certify,
            policy=trained or self.policy,
            env=self.task.env,
            sigma=sigma,
            seed=seed,
            algorithm=self.learner if isinstance(self.learner, type) else None,
            **options,
        )

    def folder(self, out: Path, seed: int) -> str:
        task = _path_label(self.task.data, out) if self.task.data else str(self.task.env_name)
        if self.policy:
            parts = [task, _path_label(Path(self.name), out)]
        else:
            parts = [f"offline-{task}" if self.task.data else task, self.name]
            parts.append(label(self.options) or "default")
        return "/".join([*map(folder_name, parts), f"seed-{seed}"])


def _path_label(path: Path, out: Path) -> str:
    """The same from any working directory, and after moving a folder that holds both."""
    parts = Path(os.path.relpath(path.resolve(), out.resolve())).parts
    return "/".join(part for part in parts if part != "..") or path.resolve().name


def checked_env(env: Any) -> NamedEnv:
    """Under its one full name, once it has been seen to open."""
    if not isinstance(env.env if isinstance(env, Copies) else env, str):
        raise MarlkitError("A sweep takes environments by name, such as 'my_env.py:make'.")
    with open_env(env) as (_, found):
        name = str(found.name)
    if not isinstance(env, Copies):
        return name
    plan = replace(env, env=name, copies=checked("copies", env.copies, int | None))
    return name if plan == Copies(name) else plan


def dataset_task(path: Path, envs: Sequence[NamedEnv]) -> Task:
    """In the environment that the dataset names, or else in the grid's only one, if any."""
    if name := load_dataset(path).env:
        given = [env for env in envs if Task(env).env_name == name]
        env = given[0] if given else checked_env(check_stored_name(name, path, "add it to envs"))
    elif len(envs) > 1:
        raise MarlkitError(f"{path} does not name its environment. Sweep it with one in envs.")
    elif envs:
        env = envs[0]
    else:
        return Task(None, path)
    load_dataset(path, env=env)
    return Task(env, path)


def policy_cells(path: Path, envs: Sequence[NamedEnv]) -> Iterator[Cell]:
    """In each of `envs`, or else in the environment that it learned in."""
    policy = load_policy(path)
    if not envs:
        if not (name := policy.origin and policy.origin.env):
            raise MarlkitError(f"{path} does not name its environment. Add it to envs.")
        envs = [checked_env(check_stored_name(name, path, "add it to envs"))]
    for env in envs:
        load_policy(path, env=env)
        yield Cell(str(path), Task(env), {}, policy=policy.file or path)


def training_cells(
    learners: Sequence[Learner], tasks: Sequence[Task], options: Mapping[str, Any]
) -> list[Cell]:
    """Each learner takes the tasks that it can, and the options that it has."""
    kinds = {_name_of(learner): (learner, find_algorithm(learner)) for learner in learners}
    for learner in learners:
        if find_algorithm(learner) is not kinds[_name_of(learner)][1]:
            raise MarlkitError(f"Two different algorithms are named {_name_of(learner)!r}.")
    shared = {key: options[key] for key in options if key not in kinds}
    for name in shared.keys() & plugin_names(ALGORITHMS):
        raise MarlkitError(f"There are options for {name!r}, which is not among the algorithms.")
    for name in shared:
        if f"{name}s" in ARGUMENTS:
            raise MarlkitError(f"A sweep takes a list, and not {name!r}. Did you mean '{name}s'?")
    cells: list[Cell] = []
    known = [*kinds, *ARGUMENTS]
    for name, (learner, kind) in kinds.items():
        own = options.get(name, {})
        if not isinstance(own, Mapping):
            raise MarlkitError(f"{name}= takes that algorithm's own options, as a dict.")
        own_tasks = [task for task in tasks if list_configs(kind, task.job)]
        if not own_tasks:
            lacking = "data" if issubclass(kind.Config, OfflineConfig) else "envs"
            raise MarlkitError(f"{name} has nothing to learn from. Give --{lacking} ({lacking}=).")
        takes = [key for task in own_tasks for key in learning_types(kind, task.job)]
        check_option_names(own, takes, [kind], "this sweep's jobs")
        known += takes
        for task in own_tasks:
            found = learning_combinations(kind, task.job, {**shared, **own})
            cells += [Cell(name, task, each, learner) for each in _drop_unused(kind, task, found)]
            check_sizes(cells)
        _check_network_options_used(own, [cell for cell in cells if cell.name == name])
    check_option_names(shared, known, [kind for _, kind in kinds.values()], "this sweep's jobs")
    _check_network_options_used(shared, cells)
    return cells


def _drop_unused(kind: type[Algorithm], task: Task, combinations: list[Options]) -> list[Options]:
    """The distinct `combinations`, each without the options that its network ignores."""
    if combinations[0].keys().isdisjoint(TRANSFORMER_OPTIONS):
        return combinations
    defaults = {"net": getattr(kind.Policy.Config, "net", None)}
    if task.env and not task.data:
        defaults |= read_env_label(task.env).suggested_for(Origin(kind, None).algorithm_name)
    distinct = {}
    for options in combinations:
        unused = find_unused_network_options(defaults | with_preset(kind, options, task.job))
        used = {name: value for name, value in options.items() if name not in unused}
        distinct[repr(used)] = used
    return list(distinct.values())


def _check_network_options_used(options: Mapping[str, Any], cells: Sequence[Cell]) -> None:
    for name in TRANSFORMER_OPTIONS:
        if name in options and not any(name in cell.options for cell in cells):
            raise MarlkitError(
                f"The option {name!r} applies to net='transformer', which none of its jobs uses."
            )


def _name_of(learner: Learner) -> str:
    if isinstance(learner, str):
        return learner
    return Origin(find_algorithm(learner), None).algorithm_name.rpartition(".")[2]


def grid_cells(
    learners: Sequence[Learner],
    envs: Sequence[Any],
    data: Sequence[Any],
    policies: Sequence[Any],
    options: Mapping[str, Any],
) -> list[Cell]:
    if not (learners or policies):
        raise MarlkitError("A sweep needs algorithms to train, or policies to certify.")
    if not all(isinstance(path, str | os.PathLike) for path in (*data, *policies)):
        raise MarlkitError("A sweep takes datasets and policies by their paths. Save them first.")
    envs = [checked_env(env) for env in envs]
    tasks = [*map(Task, envs), *(dataset_task(Path(path), envs) for path in data)]
    cells = training_cells(learners, tasks, options)
    cells += [cell for path in policies for cell in policy_cells(Path(path), envs)]
    for task in tasks:
        if not any(
            cell.task.data == task.data if task.data else cell.task.env == task.env
            for cell in cells
        ):
            raise MarlkitError(f"None of the algorithms can learn from {task.data or task.env}.")
    return cells
