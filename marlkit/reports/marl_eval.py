"""The raw data that marl-eval reads: environment, task, algorithm, run, step, metric.

It stacks all of an environment into one array, so its tasks must have the same algorithms, and
those the same runs, steps and metrics. Groups that do not fit together become other environments.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marlkit.reports.comparison import METRICS, Group, Task
from marlkit.reports.groups import gathered, unused
from marlkit.reports.stored_runs import StoredRun

STEPS = 21
PLAYS = {"greedy": "", "exploring": " (exploring curves)", None: " (no curves)"}


def marl_eval_data(tasks: Sequence[Task]) -> dict[str, Any]:
    """Of the runs that have a score."""
    by_shape = gathered((group for task in tasks for group in task.groups if group.scores), _shape)
    data: dict[str, Any] = {}
    # It takes the number of steps from the first environment.
    for (family, play, *_), groups in sorted(by_shape.items(), key=lambda item: not item[0][1]):
        by_task = gathered(groups, lambda group: group.task).values()
        for alike in gathered(by_task, lambda same: tuple(g.label for g in same)).values():
            # It keeps "extra" for itself.
            environment = data[unused(family + PLAYS[play], ["extra", *data])] = {}
            for same in alike:
                name = same[0].task.removeprefix(f"{family}/")
                environment[unused(name, environment)] = _algorithms(same)
    return data


def _shape(group: Group) -> tuple[str, str | None, int, tuple[str, ...]]:
    family, slash, _ = group.task.partition("(")[0].partition("/")
    return family if slash else "marlkit", _play(group), len(group.scores), _metrics(group)


def _play(group: Group) -> str | None:
    return next((play for play in METRICS if _all_have(group, METRICS[play]["return"])), None)


def _metrics(group: Group) -> tuple[str, ...]:
    play = _play(group)
    has_wins = group.win_rates and (not play or _all_have(group, METRICS[play]["win_rate"]))
    return ("return", "win_rate") if has_wins else ("return",)


def _all_have(group: Group, metric: str) -> bool:
    return len(group.curves(metric, list(group.scores))) == len(group.scores)


def _algorithms(groups: Sequence[Group]) -> dict[str, Any]:
    """It plots the nth steps of all runs at one place, so they end where the shortest run does."""
    counts = [0]
    if play := _play(groups[0]):
        curves = [c for g in groups for c in g.curves(METRICS[play]["return"], list(g.scores))]
        first, last = max(each.x[0] for each in curves), min(each.x[-1] for each in curves)
        counts = np.linspace(min(first, last), last, STEPS).round().astype(int).tolist()
    algorithms: dict[str, Any] = {}
    for group in groups:
        runs = {f"run_{n}": _run(group, run, counts) for n, run in enumerate(group.scores, 1)}
        # It refuses commas, and puts every key in lower case.
        algorithms[unused(group.label.replace(",", ";"), algorithms)] = runs
    return algorithms


def _run(group: Group, run: StoredRun, counts: list[int]) -> dict[str, Any]:
    score, play = group.scores[run], _play(group)
    final: dict[str, Any] = {"return": list(score.returns), "win_rate": [score.win_rate]}
    final = {name: final[name] for name in _metrics(group)}
    steps = [{"step_count": count, **final} for count in counts]
    for name in final:
        if play and (curve := run.curve(METRICS[play][name], group.task)):
            for step, value in zip(steps, curve.at(np.array(counts)).tolist(), strict=True):
                step[name] = [value]
    return {f"step_{n}": step for n, step in enumerate(steps, 1)} | {"absolute_metrics": final}
