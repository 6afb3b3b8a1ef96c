"""The page itself: one HTML file that needs no other."""

import hashlib
import itertools
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from marlkit.reports import charts
from marlkit.reports.attribution import Filed
from marlkit.reports.comparison import SIMULATOR_NOTE, WIN_RATES, Overall, Task, is_simulated
from marlkit.reports.findings_tables import Table, describe_counts, findings_tables, in_words
from marlkit.reports.folders import Contents
from marlkit.reports.groups import gathered
from marlkit.reports.stored_findings import REDO

SIGNATURE = '<meta name="generator" content="marlkit'
"""Near the top of every page, so that a report can be told from a file of the user's."""
EMBEDDED_BYTES = 1 << 20
"""A larger export is only beside the page, and not in it too."""


@dataclass(frozen=True)
class Scale:
    """Places numbers along the strip that is drawn beside a table's rows."""

    low: float
    high: float

    def __call__(self, value: float) -> str:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return f"{100 * share:.1f}%"


def render(
    title: str,
    contents: Contents,
    tasks: Sequence[Task],
    overall: Sequence[Overall],
    exports: Mapping[str, bytes],
) -> str:
    labels = dict.fromkeys(group.label for task in tasks for group in task.groups)
    # A label keeps its colour from task to task, while there are enough colours.
    shared = _numbered(labels) if len(labels) <= len(charts.COLOURS) else None
    loose = contents.uncredited
    script = (files(__package__) / "templates/page.js").read_text("utf-8")
    return (
        _templates()
        .get_template("page.html")
        .render(
            title=title,
            signature=Markup(SIGNATURE),
            version=version("marlkit"),
            contents=contents,
            sections=[_section(task, shared) for task in tasks],
            overall=overall,
            shared_series=shared or {},
            loose=_findings(loose, None, _numbered(filed.address for filed in loose)),
            notes={
                note: list(dict.fromkeys(filed.place for filed in same))
                for note, same in gathered(loose, lambda filed: filed.note).items()
            },
            loose_simulated=sorted(filter(is_simulated, {filed.task or "" for filed in loose})),
            exports=exports,
            script=Markup(script),
            script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _section(task: Task, shared: charts.Series | None) -> dict[str, Any]:
    series = shared or _numbered(group.label for group in task.groups)
    return {
        "task": task,
        "series": series,
        # Lazily, so that only one figure is in memory at a time.
        "charts": charts.learning_charts(task, series),
        "findings": _findings(task.findings, task, series),
    }


def _findings(found: Sequence[Filed], task: Task | None, series: charts.Series) -> dict[str, Any]:
    def label(filed: Filed) -> str:
        return task.group_of[filed.run].label if task and filed.run else filed.address

    tables = []
    for table in findings_tables(found, label):
        colours = _number_variants(table, series)
        tables.append((table, colours, charts.findings_charts(table, colours)))
    return {
        "tables": tables,
        "statements": {
            name: list(dict.fromkeys(filed.finding.statement for filed in same))
            for name, same in gathered(found, lambda filed: filed.result.directory_name).items()
        },
    }


def _number_variants(table: Table, series: charts.Series) -> charts.Variants:
    """A label's first variant has the label's series number, and each other one a new number."""
    numbers, unused = {}, itertools.count(len(series))
    for label, rows in gathered(table.rows, lambda row: row.label).items():
        for index, variant in enumerate(dict.fromkeys(row.variant for row in rows)):
            numbers[label, variant] = next(unused) if index else series[label]
    return numbers


def _numbered(labels: Iterable[str]) -> dict[str, int]:
    return {label: number for number, label in enumerate(dict.fromkeys(labels))}


def _number(value: float) -> str:
    size = abs(value)
    text = f"{value:,.0f}" if size >= 1000 else f"{value:.2{'g' if 0 < size < 0.1 else 'f'}}"
    return text.replace("-", "−", value < 0)


def _data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("marlkit.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "number": _number,
        "percent": "{:.1%}".format,
        "count": "{:,.0f}".format,
        "short": "{:g}".format,
        "in_words": lambda value, measure: in_words(value, measure).replace("-", "−", value < 0),
        "counts": describe_counts,
        "data_url": _data_url,
    }
    templates.globals |= {
        "colour": charts.colour,
        "scale_of": lambda values: Scale(min(values, default=0), max(values, default=0)),
        "REDO": REDO,
        "WIN_RATES": WIN_RATES,
        "SIMULATOR_NOTE": SIMULATOR_NOTE,
        "EMBEDDED_BYTES": EMBEDDED_BYTES,
    }
    return templates
