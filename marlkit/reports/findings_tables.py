"""Findings as tables, with a row for each policy, combination of settings, σ and radius."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import get_args

from marlkit.reports.attribution import Filed
from marlkit.reports.folders import in_natural_order
from marlkit.reports.groups import gathered
from marlkit.reports.stored_findings import MEASURES, Finding, Limit, Measure
from marlkit.reports.stored_runs import StoredRun, without_seeds
from marlkit.smoothing.terms import shown


@dataclass(frozen=True)
class Cell:
    findings: list[Finding]
    """One for each seed."""
    runs: frozenset[StoredRun | None]

    @property
    def values(self) -> list[float]:
        return [finding.value for finding in self.findings]

    @property
    def middle(self) -> float:
        """Some seed's own number, since a mean of bounds is proved of no policy."""
        return median_low(self.values)

    @property
    def conditions(self) -> list[str]:
        parts = (part for each in self.findings for part in each.condition.split(", "))
        episodes = describe_counts((each.episodes for each in self.findings), "episode")
        return [episodes, *filter(None, dict.fromkeys(parts))]


@dataclass(frozen=True)
class Row:
    label: str
    variant: str
    """The settings that distinguish it from other rows of its table."""
    sigma: float | None
    size: float | None
    cells: dict[Measure, Cell]

    @property
    def seeds(self) -> int:
        return max(len(cell.findings) for cell in self.cells.values())


@dataclass(frozen=True)
class Table:
    limit: Limit
    rows: list[Row]

    @property
    def measures(self) -> list[Measure]:
        return [each for each in MEASURES if any(each in row.cells for row in self.rows)]

    @property
    def shared_conditions(self) -> dict[Measure, list[str]]:
        """Those of each whole column."""
        shared = {}
        for measure in self.measures:
            first, *rest = (r.cells[measure].conditions for r in self.rows if measure in r.cells)
            shared[measure] = [each for each in first if all(each in other for other in rest)]
        return shared


def findings_tables(findings: Sequence[Filed], label: Callable[[Filed], str]) -> list[Table]:
    """A table for each limit. Findings share a row only if their settings agree."""
    by_limit, tables = gathered(findings, lambda filed: filed.finding.limit), []
    for limit in filter(by_limit.__contains__, get_args(Limit)):
        texts = describe_differences(list(map(_get_settings, by_limit[limit])))
        series: dict[tuple[str, str, float | None], list[Filed]] = {}
        for filed, text in zip(by_limit[limit], texts, strict=True):
            series.setdefault((label(filed), text, filed.finding.sigma), []).append(filed)
        rows = [
            Row(name, ", ".join(filter(None, [text, repeat])), sigma, size, _make_cells(same_size))
            for (name, text, sigma), same in series.items()
            for repeat, part in _split_repeats(same).items()
            for size, same_size in gathered(part, lambda filed: filed.finding.size).items()
        ]
        rows.sort(key=lambda r: (in_natural_order(r.label), r.sigma or 0, r.variant, r.size or 0))
        tables.append(Table(limit, rows))
    return tables


def describe_differences(settings: Sequence[dict[str, object]]) -> list[str]:
    """For each of `settings`, its entries that another one has with a different value."""
    values = defaultdict(set)
    for each in settings:
        for name, value in each.items():
            values[name].add(value)
    return [
        ", ".join(f"{name}={value}" for name, value in each.items() if len(values[name]) > 1)
        for each in settings
    ]


def describe_counts(counts: Iterable[int], noun: str) -> str:
    """Such as "1 seed" or "2 to 3 seeds"."""
    ordered = sorted(counts)
    limits = " to ".join(f"{count:,}" for count in dict.fromkeys([ordered[0], ordered[-1]]))
    return f"{limits} {noun}{'s' * (limits != '1')}"


def in_words(value: float, measure: Measure) -> str:
    if measure.kind == "observed":
        return f"{value:.1%}" if measure.is_rate else f"{value:.2f}"
    if math.isinf(value):
        # The paper's least return is infinite if its search completed no path.
        return "∞" if value > 0 and "radius" in measure.title else "none"
    return f"{shown(100 * value, 3)}%" if measure.is_rate else shown(value)


def _get_settings(filed: Filed) -> dict[str, object]:
    """The runs of a group have different policies, which a cell shows as its seeds."""
    policy = None if filed.run else filed.result.policy_checksum
    checksums = {"policy": policy, "definition": filed.result.env.checksum}
    return filed.finding.settings | {name: each[:8] for name, each in checksums.items() if each}


def _make_cells(same: Sequence[Filed]) -> dict[Measure, Cell]:
    return {
        measure: Cell([filed.finding for filed in each], frozenset(filed.run for filed in each))
        for measure, each in gathered(same, lambda filed: filed.finding.measure).items()
    }


def _split_repeats(same: list[Filed]) -> dict[str, list[Filed]]:
    """Split until each run has one environment seed, and at most one value for each cell."""

    def get_cell(filed: Filed) -> tuple[object, ...]:
        return filed.run, filed.finding.measure, filed.finding.size

    def is_consistent(part: list[Filed]) -> bool:
        starts = {(filed.run, filed.finding.env_seed) for filed in part}
        has_one_start = len(starts) == len({filed.run for filed in part})
        return has_one_start and len(set(map(get_cell, part))) == len(part)

    keys: list[Callable[[Filed], str]] = [
        lambda filed: "",
        lambda filed: f"env_seed={filed.finding.env_seed}",
        lambda filed: without_seeds(filed.place),
    ]
    for key in keys:
        if all(map(is_consistent, (parts := gathered(same, key)).values())):
            return parts
    counts: Counter[tuple[object, ...]] = Counter()

    def number_repeat(filed: Filed) -> str:
        text = f"{filed.place}, env_seed={filed.finding.env_seed}"
        counts[text, get_cell(filed)] += 1
        return f"{text} #{counts[text, get_cell(filed)]}"

    return gathered(same, number_repeat)
