"""Runs that differ only in their seed, and the shortest labels that tell such groups apart."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from marlkit.reports.folders import in_natural_order
from marlkit.reports.stored_runs import SEED_IN_PATH, TEACHER_RETURNED, StoredRun, without_seeds

Runs = list[StoredRun]

JOBS = {
    "train": "{}",
    "pretrain": "{} pre-trained",
    "finetune": "{} fine-tuned",
    "harden": "hardened",
}
FEW_TRAITS = 3
"""Where more than these differ, a label has only those that it needs."""


def gathered[T, KeyT: Hashable](
    items: Iterable[T], key: Callable[[T], KeyT]
) -> dict[KeyT, list[T]]:
    by_key = defaultdict(list)
    for item in items:
        by_key[key(item)].append(item)
    return dict(by_key)


def labelled_groups(
    runs: Runs, label_traits: Mapping[str, list[str]] | None = None
) -> dict[str, Runs]:
    """Group the runs of one task. Each group is in the order of its seeds.

    Args:
        runs: Those of the task.
        label_traits: From `select_label_traits`. By default, for this task alone.
    """
    groups: dict[str, Runs] = {}
    label_traits = label_traits or select_label_traits([runs])
    for title, alike in _group_by_traits(runs).items():
        columns = _format_traits(alike)
        for index, candidates in enumerate(alike):
            values = {name: columns[name][index] for name in label_traits[title] if name in columns}
            traits = [f"{name}={value}" for name, value in values.items() if value]
            for path, group in _told_apart_by_path(candidates).items():
                details = ", ".join(filter(None, [*traits, path]))
                label = unused(f"{title} ({details})" if details else title, groups)
                groups[label] = sorted(group, key=lambda run: run.settings.seed)
    return {label: groups[label] for label in sorted(groups, key=in_natural_order)}


def select_label_traits(runs_by_task: Iterable[Runs]) -> dict[str, list[str]]:
    """For each title, the traits that distinguish its groups on any task.

    Labels state them on every task, so that a label identifies one group across tasks.
    """
    selected: dict[str, list[str]] = {}
    for runs in runs_by_task:
        for title, alike in _group_by_traits(runs).items():
            names = [*selected.get(title, []), *_select_distinguishing(_format_traits(alike))]
            selected[title] = list(dict.fromkeys(names))
    return selected


def unused(name: str, taken: Iterable[str]) -> str:
    """`name`, or a numbered form of it, that differs from those `taken` by more than its case."""
    lower = {each.lower() for each in taken}
    forms = (name, *(f"{name} #{number}" for number in range(2, len(lower) + 2)))
    return next(form for form in forms if form.lower() not in lower)


def _title(run: StoredRun) -> str:
    title = JOBS[run.settings.job].format(run.settings.algorithm)
    title += ", teacher returned" * (TEACHER_RETURNED in run.traits)
    return title if len(run.tasks) == 1 else f"{title} on {len(run.tasks)} tasks"


def _group_by_traits(runs: Runs) -> dict[str, list[Runs]]:
    """By title."""

    def encode_traits(run: StoredRun) -> str:
        return json.dumps(run.traits, sort_keys=True, default=str)

    by_title = gathered(runs, _title).items()
    return {title: list(gathered(same, encode_traits).values()) for title, same in by_title}


def _format_traits(groups: Sequence[Runs]) -> dict[str, list[str]]:
    """By trait, its value in each group."""
    traits = [group[0].traits for group in groups]
    names = dict.fromkeys(name for each in traits for name in each)
    return {name: _as_text([each.get(name, "") for each in traits]) for name in names}


def _select_distinguishing(columns: Mapping[str, list[str]]) -> list[str]:
    differing = [name for name, column in columns.items() if len(set(column)) > 1]

    def count_distinct(names: Sequence[str]) -> int:
        return len(set(zip(*(columns[name] for name in names), strict=True)))

    chosen: list[str] = []
    for name in differing:
        if len(differing) <= FEW_TRAITS or count_distinct([*chosen, name]) > count_distinct(chosen):
            chosen.append(name)
    return chosen


def _as_text(values: Sequence[Any]) -> list[str]:
    """Paths lose the parts that all of them have."""
    paths = {value for value in values if isinstance(value, Path)}
    counts = Counter(part for path in paths for part in set(path.parts))
    short = {path: "/".join(p for p in path.parts if counts[p] < len(paths)) for path in paths}
    if len(set(short.values())) < len(paths):
        return list(map(str, values))
    return [short[each] or each.name if isinstance(each, Path) else str(each) for each in values]


def _told_apart_by_path(runs: Runs) -> dict[str, Runs]:
    """Settings do not say everything: they cannot name data or a policy that was not saved."""
    if not _repeat_a_seed(runs) and not _may_have_other_sources(runs):
        return {"": runs}
    parts: dict[str, Runs] = {}
    for pattern, alike in gathered(runs, _path_pattern).items():
        is_group = len(alike) > 1 and not _repeat_a_seed(alike)
        parts |= {pattern: alike} if is_group else {run.name: [run] for run in alike}
    if len(parts) == 1:
        return {"": runs}
    return dict(zip(_as_text([Path(path) for path in parts]), parts.values(), strict=True))


def _repeat_a_seed(runs: Runs) -> bool:
    return len({run.settings.seed for run in runs}) < len(runs)


def _may_have_other_sources(runs: Runs) -> bool:
    """Whether they learned from more things than their settings name."""
    learned_from = {run.settings.learned_from or run.folder for run in runs}
    named = {(run.settings.data, run.settings.policy) for run in runs}
    return runs[0].settings.job != "train" and len(learned_from) > len(named)


def _path_pattern(run: StoredRun) -> str:
    if SEED_IN_PATH.search(run.name):
        return without_seeds(run.name)
    return re.sub(rf"(.*)(?<![\d.]){run.settings.seed}(?![.\w])", r"\1*", run.name, count=1)
