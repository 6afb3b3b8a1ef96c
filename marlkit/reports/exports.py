"""A report's numbers as CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from marlkit.reports.attribution import Filed
from marlkit.reports.comparison import METRICS, WIN_RATES, Task, is_simulated
from marlkit.reports.statistics import Estimate

Record = dict[str, Any]

FORMULA_STARTS = tuple("=+-@\t\r")
CURVES = {
    **{metric: (name, play) for play, own in METRICS.items() for name, metric in own.items()},
    **{metric: (metric, "offline") for metric in ("loss", "held_out_loss", "held_out_accuracy")},
}
"""Each metric's name in the export, and how it was measured."""


def summary_records(tasks: Sequence[Task]) -> Iterator[Record]:
    for task in tasks:
        random = task.measured.random
        for group in task.ranked:
            record = _about(task.name) | {"group": group.label, "seeds": len(group.scores)}
            record |= _spread("return", group.mean_return) | _spread("win_rate", group.win_rate)
            record["episodes"] = group.episodes
            record["random_episodes"] = random and random.episodes
            record["random_return"] = random and random.mean_return
            record["random_win_rate"] = random and random.win_rate
            record["steps_measured_on"] = group.play if group.arrivals else None
            record["steps_seeds"] = len(group.counted) if group.arrivals else None
            for rate in WIN_RATES:
                arrival = group.arrivals.get(rate)
                record[f"steps_to_{100 * rate:.0f}"] = arrival and arrival.median
                record[f"reached_{100 * rate:.0f}"] = arrival and arrival.reached
            yield record


def run_records(tasks: Sequence[Task]) -> Iterator[Record]:
    for task in tasks:
        for run, group in task.group_of.items():
            settings, score = run.settings, group.scores.get(run)
            yield _about(task.name) | {
                "group": group.label,
                "run": run.name,
                "job": settings.job,
                "algorithm": settings.algorithm,
                "seed": settings.seed,
                "finished": run.finished,
                "seconds": run.seconds,
                "episodes": score and score.episodes,
                "greedy_return": score and score.mean_return,
                "greedy_win_rate": score and score.win_rate,
                "options": json.dumps(settings.options, ensure_ascii=False),
            }


def curve_records(tasks: Sequence[Task]) -> Iterator[Record]:
    for task in tasks:
        for run, group in task.group_of.items():
            about = _about(task.name) | {"group": group.label, "run": run.name}
            for metric, (name, play) in CURVES.items():
                if curve := run.curve(metric, task.name):
                    head = about | {"seed": run.settings.seed, "play": play, "metric": name}
                    head["clock"] = "updates" if play == "offline" else "steps"
                    for x, y in zip(curve.x.tolist(), curve.y.tolist(), strict=True):
                        yield head | {"at": int(x), "value": y}


def finding_records(tasks: Sequence[Task], loose: Sequence[Filed]) -> Iterator[Record]:
    owned: list[tuple[Task | None, Filed]] = [(t, filed) for t in tasks for filed in t.findings]
    for task, filed in owned + [(None, filed) for filed in loose]:
        finding, run = filed.finding, filed.run
        yield _about(filed.task) | {
            "group": task.group_of[run].label if task and run else None,
            "run": run and run.name,
            "seed": run and run.settings.seed,
            "folder": filed.place,
            "measure": finding.measure.title,
            "guarantee": finding.is_guaranteed,
            "sigma": finding.sigma,
            **{
                size: finding.size if finding.limit == size else None
                for size in ("radius", "budget")
            },
            "value": finding.value,
            "condition": finding.condition,
            "statement": finding.statement,
            "episodes": finding.episodes,
            "env_seed": finding.env_seed,
            "settings": json.dumps(finding.settings, ensure_ascii=False),
            "policy_checksum": filed.result.policy_checksum,
            "env_checksum": filed.result.env.checksum,
            "note": filed.note,
        }


def as_csv(records: Iterable[Record]) -> str:
    """Empty without records."""
    text = io.StringIO()
    writer = csv.writer(text)
    for number, record in enumerate(records):
        if not number:
            writer.writerow(record)
        writer.writerow(map(_inert, record.values()))
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def _about(task: str | None) -> Record:
    return {"task": task, "simulator": task and is_simulated(task)}


def _spread(name: str, estimate: Estimate | None) -> Record:
    low, high = (estimate and estimate.interval) or (None, None)
    return {f"{name}_iqm": estimate and estimate.value, f"{name}_low": low, f"{name}_high": high}
