"""`sweep`, and its tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from marlkit.core.errors import MarlkitError
from marlkit.core.options import Seed, checked
from marlkit.core.results import Result
from marlkit.experiments.axes import certifying_combinations, check_sizes, label, listed
from marlkit.experiments.grid import grid_cells
from marlkit.experiments.job import Job
from marlkit.experiments.recipes import EPISODES, Learner, NamedEnv
from marlkit.experiments.scheduler import JobResults, run_jobs
from marlkit.learning.playing import EpisodeCount
from marlkit.reports.tables import markdown_table
from marlkit.smoothing.settings import Sigma

Place = str | PathLike[str]

FIGURES = {
    "mean_return": "Mean return",
    "win_rate": "Win rate",
    "episode_return": "Return",
    "radius": "Radius",
    "deployed_radius": "Deployed radius",
    "least_return": "Least return",
    "bounds": "Bound",
    "win_rate_bounds": "Win rate bound",
}


@dataclass(frozen=True)
class Row(Result):
    """One job of a grid."""

    job: str
    policy: str
    """The algorithm, or the path of a policy from outside the sweep."""
    env: str | None
    data: str | None
    options: dict[str, Any]
    seed: int
    certify: dict[str, Any] | None = None
    """σ and the certificate's options; None for a training."""
    result: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sweep(JobResults):
    rows: tuple[Row, ...] = field(repr=False)
    """Of the jobs that finished."""

    def summary(self) -> str:
        """A table of the trainings, and one of each kind of certificate."""
        kinds = defaultdict(list)
        for row in self.rows:
            kinds[row.certify and row.certify["kind"]].append(row)
        return "\n\n".join([*map(_table, kinds.values()), super().summary()])


def sweep(
    algorithms: Learner | Sequence[Learner] = (),
    envs: NamedEnv | Sequence[NamedEnv] = (),
    seeds: Sequence[int] = (0, 1, 2),
    *,
    out: Place,
    data: Place | Sequence[Place] = (),
    policies: Place | Sequence[Place] = (),
    sigmas: float | Sequence[float] = (),
    certify: Mapping[str, Any] | None = None,
    episodes: int = EPISODES,
    workers: int | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    progress: bool = False,
    **options: Any,
) -> Sweep:
    """Train, evaluate and certify every combination that has not finished in `out`.

    Args:
        algorithms: Names or classes.
        envs: Names. Each algorithm that can learn online does so in each.
        seeds: Each is that of a training, its evaluation and its certificates.
        out: The sweep's folder.
        data: Paths of datasets. Each algorithm that can learn offline does so from each.
        policies: Paths of policies to certify, in `envs` or else in their own environments.
        sigmas: Certify every policy at each of these.
        certify: The `kind` of certificate ("steps", "return" or "expected-return") and its options.
        episodes: In each trained policy's evaluation.
        workers: As for `run_jobs`.
        ray: As for `run_jobs`.
        dry_run: As for `run_jobs`.
        progress: Show a progress bar.
        options: For the algorithms that have them. A list is an axis of the grid. Under an
            algorithm's name, a dict holds options for that one alone.
    """
    if isinstance(seeds, int) or not listed(seeds):
        raise MarlkitError("`seeds` lists the seeds, such as [0] or range(5).")
    seeds = [checked("seed", seed, Seed) for seed in listed(seeds)]
    sigmas = [checked("sigma", sigma, Sigma) for sigma in listed(sigmas)]
    episodes = checked("episodes", episodes, EpisodeCount)
    if (certify or listed(policies)) and not sigmas:
        raise MarlkitError("Certifying needs at least one σ. Give --sigma (sigmas=).")
    ways = certifying_combinations(checked("certify", certify or {}, dict[str, Any]))
    cells = grid_cells(listed(algorithms), listed(envs), listed(data), listed(policies), options)
    check_sizes(seeds, cells, range(1 + len(sigmas) * len(ways)))
    planned: list[tuple[Job, Row]] = []
    for seed, cell in product(seeds, cells):
        folder, task = cell.folder(Path(out), seed), cell.task
        if sigmas and task.env is None:
            raise MarlkitError(f"{task.data} names no environment to certify in. Add it to envs.")
        source = str(task.data) if task.data else None
        row = Row(folder, cell.name, task.env_name, source, cell.options, seed)
        trained = None if cell.policy else cell.training(folder, seed, episodes)
        planned += [(trained, row)] if trained else []
        for sigma, way in product(sigmas, ways):
            job = cell.certification(folder, trained, sigma, seed, way)
            planned.append((job, replace(row, job=job.name, certify={"sigma": sigma} | way)))
    jobs = [job for job, _ in planned]
    done = run_jobs(jobs, out, workers=workers, ray=ray, dry_run=dry_run, progress=progress)
    rows = {job.name: row for job, row in planned}
    finished = tuple(replace(rows[name], result=result) for name, result in done.results.items())
    return Sweep(**vars(done), rows=finished)


def _table(rows: Sequence[Row]) -> str:
    """The mean and standard deviation over seeds. Empty columns are left out."""
    groups: dict[tuple[tuple[str, str], ...], list[dict[str, float]]] = defaultdict(list)
    for row in rows:
        way = {name: value for name, value in (row.certify or {}).items() if name != "kind"}
        place = {"Environment": row.env, "Data": row.data}
        place |= {"Policy": row.policy, "Options": label(row.options), "Certified at": label(way)}
        groups[tuple((key, text) for key, text in place.items() if text)].append(_figures(row))
    lines = [
        dict(place)
        | {"Seeds": str(len(seeds))}
        | {name: _spread([each[name] for each in seeds if name in each]) for name in seeds[0]}
        for place, seeds in groups.items()
    ]
    first = ["Environment", "Data", "Policy", "Options", "Certified at", "Seeds"]
    names = dict.fromkeys([*first, *(name for line in lines for name in line)])
    headings = [name for name in names if any(name in line for line in lines)]
    return markdown_table(headings, [[line.get(name, "") for name in headings] for line in lines])


def _figures(row: Row) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name, title in FIGURES.items():
        if isinstance(value := row.result.get(name), dict):
            figures |= {f"{title} at {size}": float(bound) for size, bound in value.items()}
        elif value is not None:
            figures[title] = float(value)
    return figures


def _spread(values: Sequence[float]) -> str:
    if len(values) > 1 and np.isfinite(values).all():
        return f"{np.mean(values):.4g} ± {np.std(values, ddof=1):.2g}"
    return f"{sum(values) / len(values):.4g}"
