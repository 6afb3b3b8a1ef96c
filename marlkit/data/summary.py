"""A dataset in a few numbers and a histogram."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from marlkit.core.env import UNDECIDED
from marlkit.core.episodes import Ending, Episodes
from marlkit.core.options import checked
from marlkit.core.results import Result

BAR_WIDTH = 40


@dataclass(frozen=True)
class Spread(Result):
    mean: float
    std: float
    min: float
    median: float
    max: float

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Spread":
        return cls(*(float(each(values)) for each in (np.mean, np.std, np.min, np.median, np.max)))

    def summary(self) -> str:
        return (
            f"mean {self.mean:.6g}, standard deviation {round(self.std, 6):.3g}, "
            f"from {self.min:.6g} to {self.max:.6g}, median {self.median:.6g}"
        )


@dataclass(frozen=True)
class Bin(Result):
    """Returns from `low` up to `high`, which only the last bin includes."""

    low: float
    high: float
    episodes: int


@dataclass(frozen=True)
class DatasetSummary(Result):
    env: str | None
    agents: int
    episodes: int
    steps: int
    returns: Spread
    lengths: Spread
    wins: int | None
    """None if the dataset never says who won."""
    win_rate: float | None
    """As in `evaluate`, aborted episodes do not count."""
    histogram: tuple[Bin, ...] = field(repr=False)

    def summary(self) -> str:
        team = f"a team of {self.agents}" + (f" in {self.env}" if self.env else "")
        wins = "not recorded" if self.wins is None else f"{self.wins:,} ({self.win_rate:.1%})"
        return "\n".join(
            [
                f"{self.episodes:,} episodes, {self.steps:,} steps, {team}",
                f"Returns: {self.returns.summary()}",
                f"Lengths: {self.lengths.summary()}",
                f"Wins:    {wins}",
                "",
                *self._bars(),
            ]
        )

    def _bars(self) -> list[str]:
        edges = [(f"{each.low:.10g}", f"{each.high:.10g}") for each in self.histogram]
        width = max(len(edge) for pair in edges for edge in pair)
        tallest = max(each.episodes for each in self.histogram)
        lines = [f"{'Return':>{2 * width + 4}}  {'Episodes':>10}"]
        for (low, high), each in zip(edges, self.histogram, strict=True):
            # Rounded up, so that a rare return still shows.
            bar = "#" * -(-BAR_WIDTH * each.episodes // tallest)
            lines.append(f"{low:>{width}} to {high:>{width}}  {each.episodes:>10,}  {bar}".rstrip())
        return lines


def summary_of(data: Episodes, env: str | None, bins: int) -> DatasetSummary:
    bins = checked("bins", bins, Annotated[int, Meta(ge=2, le=1000)])
    unknown, wins = data.won == UNDECIDED, int((data.won == 1).sum())
    aborted = int((unknown & (data.endings == Ending.TRUNCATED_UNSEEN)).sum())
    return DatasetSummary(
        env=env,
        agents=data.spec.size,
        episodes=len(data),
        steps=data.steps,
        returns=Spread.of(data.returns),
        lengths=Spread.of(data.lengths),
        wins=None if unknown.all() else wins,
        win_rate=None if unknown.all() else wins / (len(data) - aborted),
        histogram=_histogram(data.returns, bins),
    )


def _histogram(returns: NDArray[np.float64], bins: int) -> tuple[Bin, ...]:
    """At most about `bins` bins, with round edges."""
    # Here, so that loading a dataset does not wait for matplotlib.
    from matplotlib.ticker import MaxNLocator

    # Six digits, so that the rounding in a sum of rewards cannot carry it over an edge.
    decimals = 5 - int(np.floor(np.log10(np.abs(returns).max(initial=1e-6))))
    returns = returns.round(decimals) + 0.0
    low, high = float(returns.min()), float(returns.max())
    if low == high:
        return (Bin(low, high, len(returns)),)
    ticks = MaxNLocator(bins, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)
    edges = np.round(ticks, decimals + 5) + 0.0
    edges = edges[edges.searchsorted(low, "right") - 1 : edges.searchsorted(high) + 1]
    counts = np.histogram(returns, edges)[0]
    return tuple(map(Bin, edges[:-1].tolist(), edges[1:].tolist(), counts.tolist()))
