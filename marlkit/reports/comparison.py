"""Groups of runs side by side: on each task, and over several."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

import numpy as np

from marlkit.learning.progress import ReportProgress
from marlkit.reports.attribution import Filed
from marlkit.reports.folders import Contents, in_natural_order
from marlkit.reports.groups import gathered, labelled_groups, select_label_traits
from marlkit.reports.measuring import Measured, Plan, measure
from marlkit.reports.statistics import Curve, Estimate, estimate
from marlkit.reports.stored_runs import Score, StoredRun

WIN_RATES = (0.2, 0.4, 0.6, 0.8, 1.0)
METRICS = {
    "greedy": {"return": "greedy_return", "win_rate": "greedy_win_rate"},
    "exploring": {"return": "mean_return", "win_rate": "win_rate"},
}
"""By how the episodes were played, the names of their metrics."""
SIMULATED = "smac-sim/"
"""By name, since the label must not depend on whether the environment opens."""
SIMULATOR_NOTE = "These results are the simulator's, and not StarCraft II's."


@dataclass(frozen=True)
class Arrival:
    """The steps that each seed took to a win rate; infinite for one that never got there."""

    steps: Sequence[float]

    @property
    def reached(self) -> int:
        return sum(map(math.isfinite, self.steps))

    @property
    def median(self) -> float | None:
        """None unless more than half got there."""
        return middle if math.isfinite(middle := median(self.steps)) else None


@dataclass(frozen=True, eq=False)
class Group:
    """The runs of one task that differ only in their seed."""

    task: str
    label: str
    runs: list[StoredRun]
    scores: dict[StoredRun, Score]

    @property
    def episodes(self) -> int | None:
        """Behind each of its scores."""
        return next((score.episodes for score in self.scores.values()), None)

    def describe_points(self, play: str) -> str:
        """The episodes behind each point of its curves of `play`, a key in METRICS."""
        count = self.runs[0].settings.options.get("evaluation_episodes")
        if play == "exploring" or count is None:
            return "the episodes of one round" if play == "exploring" else "unrecorded episodes"
        return f"{count} episode{'s' * (count != 1)}"

    @cached_property
    def returns(self) -> list[float]:
        return [score.mean_return for score in self.scores.values()]

    @cached_property
    def win_rates(self) -> list[float]:
        """Empty unless every score has one."""
        rates = [score.win_rate for score in self.scores.values() if score.win_rate is not None]
        return rates if len(rates) == len(self.scores) else []

    @cached_property
    def mean_return(self) -> Estimate | None:
        return estimate(self.returns) if self.returns else None

    @cached_property
    def win_rate(self) -> Estimate | None:
        return estimate(self.win_rates) if self.win_rates else None

    @property
    def counted(self) -> list[StoredRun]:
        """Unfinished runs count in the statistics of curves only until one has finished."""
        return [run for run in self.runs if run.finished] or self.runs

    def curves(self, metric: str, runs: Sequence[StoredRun] | None = None) -> list[Curve]:
        found = (run.curve(metric, self.task) for run in runs or self.counted)
        return [curve for curve in found if curve]

    @property
    def play(self) -> str | None:
        """The key in METRICS of its best curves; None if it took no steps in this task."""
        return next((play for play, names in METRICS.items() if self.curves(names["return"])), None)

    @cached_property
    def arrivals(self) -> dict[float, Arrival]:
        """A run that took steps and has no win rates never won."""
        if not self.play or not self.curves(metric := METRICS[self.play]["win_rate"]):
            return {}
        curves = [run.curve(metric, self.task) for run in self.counted]
        return {
            rate: Arrival([each.first_reaching(rate) if each else math.inf for each in curves])
            for rate in WIN_RATES
        }


@dataclass(frozen=True)
class Task:
    name: str
    groups: list[Group]
    measured: Measured
    findings: list[Filed]

    @property
    def is_simulated(self) -> bool:
        return is_simulated(self.name)

    @property
    def unverified_run_count(self) -> int:
        """The runs that played here and recorded no checksum of the environment."""
        return sum(any(not env.checksum for env in run.settings.envs) for run in self.group_of)

    @cached_property
    def group_of(self) -> dict[StoredRun, Group]:
        return {run: group for group in self.groups for run in group.runs}

    @property
    def ranked(self) -> list[Group]:
        return sorted(
            self.groups, key=lambda g: -g.mean_return.value if g.mean_return else math.inf
        )

    def normalised(self, returns: Sequence[float]) -> list[float]:
        """From 0 for the worst of the runs and random play, to 1 for the best."""
        scores = filter(None, [*self.measured.scores.values(), self.measured.random])
        known = np.array([score.mean_return for score in scores])
        return list((np.array(returns) - known.min()) / (np.ptp(known) or 1))


@dataclass(frozen=True)
class Overall:
    """The groups whose label has scores on every one of `tasks`."""

    tasks: tuple[Task, ...]
    returns: dict[str, Estimate] = field(default_factory=dict)
    win_rates: dict[str, Estimate] = field(default_factory=dict)
    groups: dict[str, list[Group]] = field(default_factory=dict)
    """For each label, its group on each of `tasks`."""

    @property
    def omitted_labels(self) -> list[str]:
        """Those with scores on only some of `tasks`."""
        labels = (group.label for task in self.tasks for group in task.groups if group.scores)
        return [label for label in dict.fromkeys(labels) if label not in self.groups]


def is_simulated(task: str) -> bool:
    return task.startswith(SIMULATED)


def compare(contents: Contents, plan: Plan, report: ReportProgress) -> list[Task]:
    findings = gathered(contents.findings, lambda filed: filed.run and filed.task)
    names, tasks = task_names(contents.runs), []
    runs_by_task = [[run for run in contents.runs if name in run.shown_tasks] for name in names]
    label_traits = select_label_traits(runs_by_task)
    for number, (name, runs) in enumerate(zip(names, runs_by_task, strict=True)):

        def report_part(done: float, note: str, number: int = number) -> None:
            report((number + done) / len(names), note)

        report_part(0, name)
        measured = measure(name, contents.envs[name], runs, plan, report_part)
        groups = [
            group
            for label, same in labelled_groups(runs, label_traits).items()
            for group in _split_by_episodes(name, label, same, measured.scores)
        ]
        tasks.append(Task(name, groups, measured, findings.get(name, [])))
    return tasks


def _split_by_episodes(
    task: str, label: str, runs: list[StoredRun], scores: dict[StoredRun, Score]
) -> Iterator[Group]:
    """Scores from different episode counts share no interval. Unscored runs join the first."""
    counts = [scores[run].episodes for run in runs if run in scores] or [0]
    parts = gathered(runs, lambda run: scores[run].episodes if run in scores else counts[0])
    for count, same in parts.items():
        name = f"{label} [episodes={count}]" if len(parts) > 1 else label
        yield Group(task, name, same, {run: scores[run] for run in same if run in scores})


def task_names(runs: Sequence[StoredRun]) -> list[str]:
    return sorted({name for run in runs for name in run.shown_tasks}, key=in_natural_order)


def over_tasks(tasks: Sequence[Task]) -> list[Overall]:
    """A comparison for each set of tasks that some label covers."""
    scored = [{group.label: group for group in task.groups if group.scores} for task in tasks]
    labels = dict.fromkeys(label for groups in scored for label in groups)
    covers = {label: tuple(n for n, on in enumerate(scored) if label in on) for label in labels}
    comparisons = []
    for numbers in sorted({each for each in covers.values() if each[1:]}, key=lambda n: -len(n)):
        overall = Overall(tuple(tasks[n] for n in numbers))
        for label in (label for label in labels if {*numbers} <= {*covers[label]}):
            groups = [scored[n][label] for n in numbers]
            pairs = zip(overall.tasks, groups, strict=True)
            overall.returns[label] = estimate(*(task.normalised(g.returns) for task, g in pairs))
            overall.groups[label] = groups
            if all(group.win_rates for group in groups):
                overall.win_rates[label] = estimate(*(group.win_rates for group in groups))
        # A lone group's normalised return would only compare it with itself.
        if len(overall.returns) > 1 or overall.win_rates:
            comparisons.append(overall)
    return comparisons
