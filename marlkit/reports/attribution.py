"""Credits results to runs by the checksums of their policy and their environment."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from marlkit.core.policy_file import POLICY_FILE
from marlkit.learning.run_folder import BEST_FILE
from marlkit.reports.stored_findings import Finding, StoredResult
from marlkit.reports.stored_runs import EnvIdentity, StoredRun, read_policy_checksum

NO_CHECKSUM = (
    "Saved by release 0.5.0 or earlier, which recorded no checksum of the policy. Repeat the "
    "command to credit it to a run."
)
NO_WEIGHTS = "The policy is a function without weights, so it has no checksum."
OTHER_POLICY = f"No finished run in this report has a readable {POLICY_FILE} with its checksum."
BEST_POLICY = f"Computed from a run's {BEST_FILE}, which is not that run's final policy."
OTHER_ENV = "The policy is a run's, but the environment or its definition is not that run's."


@dataclass(frozen=True)
class Filed:
    """A finding, and the run that it is credited to."""

    finding: Finding
    result: StoredResult
    run: StoredRun | None
    task: str | None
    """The run's task, or without a run the environment that the file names."""
    note: str = ""
    """Why it is credited to no run."""

    @property
    def place(self) -> str:
        """Its directory: relative to the run's if it is inside, or else named as a run is."""
        if self.run and self.result.directory.is_relative_to(self.run.folder):
            return self.result.directory.relative_to(self.run.folder).as_posix()
        return self.result.directory_name

    @property
    def address(self) -> str:
        """Its label if it has no run."""
        return f"{self.place} in {self.task}" if self.task else self.place


class TaskNames:
    """Names the tasks. Each definition of an environment is a task of its own."""

    def __init__(self, envs: Iterable[EnvIdentity]) -> None:
        self._checksums: dict[str | None, set[str]] = defaultdict(set)
        self.envs: dict[str, EnvIdentity] = {}
        """By task name."""
        for env in envs:
            self._checksums[env.name].update(filter(None, [env.checksum]))

    def register(self, env: EnvIdentity) -> str:
        """The task name of `env`. Without a checksum, it joins the only definition of its name."""
        name, checksums = str(env.name), self._checksums[env.name]
        if len(checksums) > 1:
            name += f" [definition {(env.checksum or 'unknown')[:8]}]"
        else:
            env = replace(env, checksum=next(iter(checksums), None))
        self.envs[name] = env
        return name


def credit_results(
    runs: Sequence[StoredRun], results: Sequence[StoredResult]
) -> tuple[list[StoredRun], list[Filed], dict[str, EnvIdentity]]:
    """Credit each result to every run that has its policy and its environment.

    Returns:
        The runs with their tasks and scores, the findings of all results that did not become a
        score, and the environment of each task.
    """
    by_policy: dict[str | None, list[StoredResult]] = defaultdict(list)
    for result in results:
        if result.policy_checksum:
            by_policy[result.policy_checksum].append(result)
    evaluations = {run: _select_evaluation(run, by_policy[run.policy_checksum]) for run in runs}
    scored_envs = {run: _get_scored_env(run, each) for run, each in evaluations.items() if each}
    names = TaskNames([*(env for run in runs for env in run.envs), *scored_envs.values()])
    scored_runs, findings, credited = [], [], set()
    for stored_run, evaluation in evaluations.items():
        envs, score = stored_run.envs, None
        if evaluation and evaluation.score:
            scored_env = scored_envs[stored_run]
            score = replace(evaluation.score, env=names.register(scored_env))
            unknown = replace(scored_env, checksum=None)
            envs = tuple(scored_env if env == unknown else env for env in envs)
        run = replace(stored_run, tasks=tuple(map(names.register, envs)), score=score)
        scored_runs.append(run)
        # A copy of a result counts once, and a copy of the run's evaluation is no finding.
        seen = {evaluation.content} if evaluation else set()
        tasks = {names.envs[task]: task for task in run.shown_tasks}
        for result in _sort_by_proximity(by_policy[run.policy_checksum], run.folder):
            if env := result.env.find_match(tasks):
                credited.add(result)
                if result.content not in seen:
                    findings += [Filed(each, result, run, tasks[env]) for each in result.findings]
                seen.add(result.content)
    findings += _explain([result for result in results if result not in credited], runs)
    return scored_runs, findings, names.envs


def _select_evaluation(run: StoredRun, results: Sequence[StoredResult]) -> StoredResult | None:
    """Of `results`, which are all of the run's policy."""
    for result in _sort_by_proximity(results, run.folder):
        # A dataset may come from another environment than the one that its policy is for.
        names = (env.name for env in run.envs)
        is_transfer = run.settings.job == "pretrain" and result.env.name not in (None, *names)
        if result.score and (is_transfer or result.env.find_match(run.envs)):
            return result
    return None


def _get_scored_env(run: StoredRun, evaluation: StoredResult) -> EnvIdentity:
    env = evaluation.env.find_match(run.envs) or evaluation.env
    return replace(env, checksum=env.checksum or evaluation.env.checksum)


def _sort_by_proximity(results: Sequence[StoredResult], directory: Path) -> list[StoredResult]:
    return sorted(results, key=lambda result: not result.directory.is_relative_to(directory))


def _explain(results: Sequence[StoredResult], runs: Sequence[StoredRun]) -> Iterator[Filed]:
    """The findings of `results`, which are credited to no run, each with the reason."""
    notes: Mapping[str | None, str] = {}
    if any(result.policy_checksum for result in results):
        notes = {read_policy_checksum(run.folder / BEST_FILE): BEST_POLICY for run in runs} | {
            run.policy_checksum: OTHER_ENV for run in runs
        }
    for result in results:
        if result.policy_checksum:
            note = notes.get(result.policy_checksum, OTHER_POLICY)
        else:
            note = NO_CHECKSUM if result.predates_checksums else NO_WEIGHTS
        yield from (Filed(each, result, None, result.env.name, note) for each in result.findings)
