"""`run_jobs`."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from graphlib import TopologicalSorter
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import cloudpickle
from msgspec import Meta

from marlkit.core.files import check_output_folder
from marlkit.core.options import checked
from marlkit.core.results import Result
from marlkit.core.staging import holding
from marlkit.envs.worker import POLL_SECONDS
from marlkit.experiments.job import Job, with_needs
from marlkit.experiments.job_process import Order, Outcome
from marlkit.experiments.ledger import RECORDS, Ledger
from marlkit.experiments.pools import Pool, open_pool
from marlkit.learning.progress import progress_bar

ATTEMPTS = 3
"""For a job whose process is killed. One that raises an error would only raise it again."""
SHOWN_FAILURES = 20


@dataclass(frozen=True)
class JobResults(Result):
    folder: str
    results: dict[str, Any] = field(repr=False)
    """What each finished job returned, by name."""
    failures: dict[str, str]
    """Why each of the others did not finish."""
    skipped: int
    """How many had finished before this call."""
    jobs: int

    def summary(self) -> str:
        done, failed = len(self.results), list(self.failures.items())
        lines = [
            f"{done:,} of {self.jobs:,} jobs have finished in {self.folder}"
            + f", {self.skipped:,} of them earlier" * bool(self.skipped)
            + "."
        ]
        lines += [f"Failed: {name}: {error}" for name, error in failed[:SHOWN_FAILURES]]
        if failed:
            records = Path(self.folder, RECORDS)
            lines.append(f"Tracebacks are in {records}. The same command tries those jobs again.")
        return "\n".join(lines)


def run_jobs(
    jobs: Iterable[Job],
    out: str | PathLike[str],
    *,
    workers: int | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    progress: bool = False,
) -> JobResults:
    """Run those of `jobs`, and of the jobs that they need, that have not finished in `out`.

    Of the jobs that are ready, the earliest starts first. One that fails stops only those that
    need it.

    Args:
        jobs: What to run.
        out: The folder that holds every job's folder.
        workers: How many run at once. By default, one for each core of the machine or cluster.
        ray: The address of a Ray cluster, whose machines all see `out`.
        dry_run: Run and write nothing, and give the results that are there.
        progress: Show a progress bar.
    """
    workers = checked("workers", workers, Annotated[int, Meta(ge=1, le=4096)] | None)
    ray, folder = checked("ray", ray, str | None), Path(out).absolute()
    ledger = Ledger(folder, with_needs(jobs))
    if not dry_run:
        check_output_folder(folder, overwrite=True)
    with nullcontext() if dry_run else holding(folder, "sweep"):
        ended = {name: Outcome(result) for name, result in ledger.finished().items()}
        skipped, left = len(ended), [job for job in ledger.jobs if job.name not in ended]
        if left and not dry_run:
            with open_pool(workers, ray) as pool, progress_bar("Sweeping", progress) as show:
                total, failed = len(ledger.jobs), 0
                show(skipped / total, f"{skipped:,} of {total:,} jobs")
                for name, outcome in _Schedule(left, folder, ledger, pool):
                    ended[name], failed = outcome, failed + (outcome.error is not None)
                    failures = f", {failed:,} failed" if failed else ""
                    show(len(ended) / total, f"{len(ended):,} of {total:,} jobs{failures}")
    in_order = {job.name: ended[job.name] for job in ledger.jobs if job.name in ended}
    return JobResults(
        folder=str(out),
        results={name: each.result for name, each in in_order.items() if each.error is None},
        failures={name: each.error for name, each in in_order.items() if each.error is not None},
        skipped=skipped,
        jobs=len(ledger.jobs),
    )


class _Schedule:
    """Runs the jobs, and yields each one's name and outcome. Jobs go by their numbers here."""

    def __init__(self, jobs: list[Job], out: Path, ledger: Ledger, pool: Pool) -> None:
        self._jobs, self._out, self._ledger, self._pool = jobs, out, ledger, pool
        numbers = {job.name: number for number, job in enumerate(jobs)}
        self._graph = TopologicalSorter(
            {
                number: [numbers[need.name] for need in job.needs if need.name in numbers]
                for number, job in enumerate(jobs)
            }
        )
        self._ready: list[int] = []
        self._running: dict[Future[Outcome], int] = {}
        self._attempts: Counter[int] = Counter()
        self._failed: set[str] = set()

    def __iter__(self) -> Iterator[tuple[str, Outcome]]:
        for job in self._jobs:
            self._ledger.forget(job.name)
        self._graph.prepare()
        while self._graph.is_active():
            for number in self._graph.get_ready():
                heapq.heappush(self._ready, number)
            for number, outcome in self._start_next() if self._has_room() else self._collect():
                if outcome.error is not None:
                    self._failed.add(self._jobs[number].name)
                self._graph.done(number)
                yield self._jobs[number].name, outcome

    def _has_room(self) -> bool:
        return bool(self._ready) and len(self._running) < self._pool.size

    def _start_next(self) -> Iterator[tuple[int, Outcome]]:
        number = heapq.heappop(self._ready)
        job = self._jobs[number]
        if lost := [need.name for need in job.needs if need.name in self._failed]:
            yield number, Outcome(error=f"It needs {lost[0]}, which failed.")
            return
        call = partial(job.function, self._out / job.name, **job.arguments_in(self._out))
        try:
            order = Order(cloudpickle.dumps(call), self._ledger.file(job.name), Path.cwd())
            self._ledger.note(job.name, None)
        except Exception as error:
            yield number, Outcome(error=f"It cannot start: {error}")
            return
        self._attempts[number] += 1
        self._running[self._pool.submit(order)] = number

    def _collect(self) -> Iterator[tuple[int, Outcome]]:
        # With a time limit, since a Ctrl-C that lands on another thread does not end a wait.
        for future in wait(self._running, POLL_SECONDS, FIRST_COMPLETED).done:
            number, death = self._running.pop(future), future.exception()
            if death and self._attempts[number] < ATTEMPTS:
                heapq.heappush(self._ready, number)
                continue
            outcome = _lost(death) if death else future.result()
            self._ledger.note(self._jobs[number].name, outcome)
            yield number, outcome


def _lost(death: BaseException) -> Outcome:
    cause = str(death).strip().partition("\n")[0]
    return Outcome(error=f"Its process was lost {ATTEMPTS} times. {cause}", traceback=str(death))
