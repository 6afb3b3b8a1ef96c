"""Ever wider scans of the tree, until every level is settled or a limit is met."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from marlkit.learning.progress import ReportProgress
from marlkit.smoothing.gates import Level
from marlkit.smoothing.tree import OutOfTimeError, Path, Scan, Tree

WIDENING = 4
WITNESS_WIDTH = 8
WITNESS_SHARE = 0.2
"""Of the time, kept for following the unfinished levels' paths to an end."""


@dataclass
class Clock:
    seconds: float
    began: float = field(default_factory=time.perf_counter)

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    @property
    def is_up(self) -> bool:
        return self.elapsed > self.seconds

    def tick(self) -> None:
        if self.is_up:
            raise OutOfTimeError


def search_levels(
    tree: Tree, levels: Sequence[Level], memory_bytes: float, clock: Clock, report: ReportProgress
) -> dict[Level, Scan]:
    """`levels` are in order of radius, the ideal ones first."""
    scans = dict.fromkeys(levels, Scan(Path(), -math.inf))
    widths, seconds = dict.fromkeys(levels, 0), clock.seconds

    def widest() -> int:
        return max(1, int(memory_bytes // tree.edge_bytes))

    def improve(level: Level, width: int, *, to_the_end: bool) -> None:
        settled = sum(scan.finished for scan in scans.values())
        report(max(settled / len(levels), clock.elapsed / seconds), f"{tree.nodes:,} nodes")
        known = (scans[each].worst for each in levels if each.is_within(level))
        worst = min(known, key=lambda path: path.earned)
        scan = tree.scan(level, width, worst, to_the_end=to_the_end)
        # A scan that is narrow, or runs out of time, may prove less than the one before.
        scans[level] = replace(scan, unexplored=max(scan.unexplored, scans[level].bound))

    def turns() -> dict[Level, int]:
        """Each radius keeps one widening behind the next smaller one of its kind."""
        unsettled = (x for x in levels if not scans[x].finished and widths[x] < widest())
        return {
            level: widths[level] * WIDENING**rank
            for _, kind in groupby(unsettled, lambda each: each.deployed)
            for rank, level in enumerate(kind)
            if not (widths[level] and clock.is_up)
        }

    clock.seconds = seconds - WITNESS_SHARE * (seconds - clock.elapsed)
    while waiting := turns():
        level = min(waiting, key=waiting.__getitem__)
        widths[level] = min(max(widths[level], 1) * WIDENING, widest())
        improve(level, widths[level], to_the_end=False)
    clock.seconds = seconds
    for level in levels:
        if not (scans[level].finished or level.deployed):
            improve(level, min(WITNESS_WIDTH, widest()), to_the_end=True)
    report(1, f"{tree.nodes:,} nodes")
    return scans
