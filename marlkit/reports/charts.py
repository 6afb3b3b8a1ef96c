"""A page's charts, as SVG. They hold none of the user's text: the page has the legends."""

import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from marlkit.reports.comparison import METRICS, Group, Task
from marlkit.reports.findings_tables import Cell, Row, Table, describe_counts
from marlkit.reports.groups import gathered
from marlkit.reports.plots import SIZES, show_little_below
from marlkit.reports.statistics import Curve, band
from marlkit.reports.stored_findings import CUT_SHORT, MEAN_RETURN, PGD_RETURN, RADIUS, REDO, RETURN

COLOURS = (
    *("#2f7ed8", "#e8710a", "#1a9e77", "#c5479b", "#8a63d2"),
    *("#c9a100", "#17a9c4", "#d9453d", "#7a9a2e", "#a5714f"),
    *("#86b9f2", "#f5b073", "#72d3a9", "#eea0d3", "#bfa8ee"),
    *("#6f6a1f", "#0f6c7d", "#96302b", "#4b55a8", "#8b929c"),
)
INK = "#010203"
"""Stands for the page's own text colour, which follows the reader's theme."""
STYLE = {
    "svg.fonttype": "none",
    "font.size": 11.5,
    "axes.grid": True,
    "axes.xmargin": 0.01,
    "grid.alpha": 0.16,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left", "bottom")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{part}.color": INK for part in ("text", "grid", "xtick", "ytick")},
    "axes.labelcolor": INK,
}
OFFLINE = {"loss": "Training loss", "held_out_loss": "Held-out loss"}
PLAYS = {"greedy": "greedy evaluations", "exploring": "while exploring"}

Series = Mapping[str, int]
"""The number of each label, which gives its colour."""
Variants = Mapping[tuple[str, str], int]
"""The series number of each label and variant in a table of findings."""


@dataclass(frozen=True)
class Chart:
    title: str
    detail: str
    x_label: str
    counts: str
    """Of the seeds and episodes behind it."""
    is_rate: bool = False
    axes: Axes = field(default_factory=lambda: _new_axes())

    def svg(self, key: str) -> Markup:
        """`key` keeps its ids apart from those of the page's other charts."""
        axes, text = self.axes, io.StringIO()
        axes.set_xlabel(self.x_label)
        axes.set_xlim(left=0)
        is_count = self.x_label not in SIZES.values()
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_count, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if is_count:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if self.is_rate:
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        with matplotlib.style.context(["default", STYLE, {"svg.hashsalt": key}]):
            axes.figure.canvas.print_figure(text, format="svg", facecolor="none")
        svg = "<svg" + text.getvalue().partition("<svg")[2]
        svg = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", svg, flags=re.DOTALL)
        svg = re.sub(r'<g id="(band|seed|line)-(\d+)"', r'<g class="\1" data-series="\2"', svg)
        svg = re.sub(r'<g id="[^"]*"', "<g", svg)
        return Markup(re.sub(r"(\.\d)\d+(?= )|\s+(?=\s)", r"\1", svg).replace(INK, "currentColor"))

    def line(self, curve: Curve, series: int, kind: str = "line", /, **style: Any) -> None:
        own: dict[str, Any] = {"color": colour(series), "gid": f"{kind}-{series}", "linewidth": 2}
        dot: dict[str, Any] = {"marker": "o", "markersize": 4} if len(curve.x) == 1 else {}
        self.axes.plot(curve.x, curve.y, **(own | dot | style))


def colour(series: int) -> str:
    return COLOURS[series % len(COLOURS)]


def learning_charts(task: Task, series: Series) -> Iterator[Chart]:
    """Greedy and exploring episodes never share a chart."""
    random = task.measured.random
    levels = {"Return": random.mean_return, "Win rate": random.win_rate} if random else {}
    for play in (play for play in METRICS if any(group.play == play for group in task.groups)):
        returns, wins = METRICS[play].values()
        for metric, title in ((returns, "Return"), (wins, "Win rate")):
            if groups := [group for group in task.groups if group.curves(metric)]:
                points = " or ".join(dict.fromkeys(group.describe_points(play) for group in groups))
                counts = f"{_describe_seeds(groups, metric)}; each point is from {points}"
                chart = Chart(title, PLAYS[play], "Environment steps", counts, metric == wins)
                _draw_groups(chart, groups, metric, series)
                if (level := levels.get(title)) is not None:
                    chart.axes.axhline(level, color=INK, linestyle=(0, (2, 3)), linewidth=1.2)
                yield chart
    for metric, title in OFFLINE.items():
        if groups := [group for group in task.groups if group.curves(metric)]:
            detail = "pre-training; each algorithm has its own loss"
            chart = Chart(title, detail, "Updates", _describe_seeds(groups, metric))
            _draw_groups(chart, groups, metric, series)
            yield chart


def findings_charts(table: Table, series: Variants) -> Iterator[Chart]:
    """One for each σ that has more than a point to show."""
    for sigma, rows in gathered(table.rows, lambda row: row.sigma).items():
        smoothing = "not smoothed" if sigma is None else f"σ = {sigma:g}"
        if table.limit == "episode":
            yield from _radius_chart(rows, smoothing, series)
        elif len({row.size for row in rows}) > 1:
            yield from _return_chart(rows, smoothing, SIZES[table.limit], series)


def _describe_seeds(groups: Sequence[Group], metric: str) -> str:
    return describe_counts((len(group.curves(metric)) for group in groups), "seed")


def _describe_cells(cells: Sequence[Cell]) -> str:
    episodes = describe_counts((each.episodes for c in cells for each in c.findings), "episode")
    return f"{describe_counts((len(cell.findings) for cell in cells), 'seed')}, {episodes}"


def _draw_groups(chart: Chart, groups: Sequence[Group], metric: str, series: Series) -> None:
    for group in groups:
        number, seeds = series[group.label], group.curves(metric, group.runs)
        for curve in seeds if len(seeds) > 1 else ():
            chart.line(curve.thinned(), number, "seed", linewidth=0.8)
        if middle := band(group.curves(metric)):
            if middle.interval is not None:
                (low, high), name = middle.interval, f"band-{number}"
                chart.axes.fill_between(middle.x, low, high, facecolor=colour(number), gid=name)
            chart.line(Curve(middle.x, middle.middle), number, zorder=3)


def _radius_chart(rows: Sequence[Row], smoothing: str, series: Variants) -> Iterator[Chart]:
    if rows := [row for row in rows if RADIUS in row.cells]:
        which = ", middle seed" * any(row.seeds > 1 for row in rows)
        detail = f"{smoothing}, ideal policy{which}"
        counts = _describe_cells([row.cells[RADIUS] for row in rows])
        chart = Chart("Certified radius by step", detail, "Step", counts)
        for row in rows:
            cell = row.cells[RADIUS]
            if by_step := cell.findings[cell.values.index(cell.middle)].by_step:
                chart.line(by_step, series[row.label, row.variant], linewidth=1.5)
        chart.axes.set_ylim(bottom=-0.02 * chart.axes.get_ylim()[1])
        yield chart


def _return_chart(
    rows: Sequence[Row], smoothing: str, x_label: str, series: Variants
) -> Iterator[Chart]:
    # Between two sizes, the larger one's bound holds.
    bound = {"drawstyle": "steps-pre", "marker": "o", "markersize": 4}
    attacked = {"linestyle": "--", "marker": "x", "markersize": 6, "linewidth": 1.4}
    styles = {RETURN: bound, MEAN_RETURN: bound, PGD_RETURN: attacked}
    cells = [(row, each, row.cells[each]) for each in styles for row in rows if each in row.cells]
    if not cells:
        return
    by_key = gathered(
        cells, lambda each: "under PGD (dashed)" if each[1] is PGD_RETURN else "certified (solid)"
    )
    counts = [f"{key}: {_describe_cells([c for *_, c in same])}" for key, same in by_key.items()]
    counts += [REDO] * any(REDO in cell.conditions for *_, cell in cells)
    chart = Chart("Return", smoothing, x_label, "; ".join(counts))
    # The points of one curve come from the same runs.
    curves = gathered(cells, lambda each: (each[0].label, each[0].variant, each[1], each[2].runs))
    for (label, variant, measure, _), same in curves.items():
        points = np.array([(row.size, cell.middle) for row, _, cell in same], float)
        chart.line(Curve(*points.T), series[label, variant], "line", **styles[measure])
    # An unfinished search's bound can lie so far below any real return as to flatten the rest.
    settled = [cell.middle for *_, cell in cells if CUT_SHORT not in cell.conditions]
    if settled := list(filter(math.isfinite, settled)):
        show_little_below(chart.axes, settled)
    yield chart


def _new_axes() -> Axes:
    with matplotlib.style.context(["default", STYLE]):
        return Figure(figsize=(4.8, 3.1)).add_axes((0.115, 0.155, 0.85, 0.81), facecolor="none")
