"""Where units can go, and the way from any cell to any other."""

from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from marlkit_wrappers.smac_sim.records import FLYING, MAX_CELLS, STRIDING, WALKING
from marlkit_wrappers.smac_sim.scenario import faulty

GROUND, CLIFF, VOID = ".", "^", "#"
BORDER = 2
"""Cells at each edge that are out of play."""
MIN_CELLS = 8
CLEARANCE = 0.3
"""A straight way keeps this far from walls."""


Waypoints = NDArray[np.int16]


class Terrain(NamedTuple):
    """The first axis of each array is the way of moving. Cell (x, y) has the number y·width + x."""

    open: NDArray[np.bool_]
    """[3,height,width]"""
    waypoints: Waypoints
    """[2,cells,cells]: to reach the first cell from the second, head for this one.

    It is empty where every way is straight, as it always is for a unit that flies.
    """


@lru_cache(maxsize=16)
def build_terrain(drawing: str) -> Terrain:
    cells = _parse(drawing)
    passable = np.zeros((3, *cells.shape), np.bool_)
    inside = (slice(BORDER, -BORDER),) * 2
    passable[WALKING][inside] = cells[inside] == GROUND
    passable[STRIDING][inside] = cells[inside] != VOID
    passable[FLYING][inside] = True
    if _is_rectangle(passable[WALKING]) and _is_rectangle(passable[STRIDING]):
        return Terrain(passable, np.zeros((0, 0, 0), np.int16))
    walking = _waypoints(passable[WALKING])
    striding = _waypoints(passable[STRIDING]) if CLIFF in drawing else walking
    return Terrain(passable, np.stack([walking, striding]))


def _parse(drawing: str) -> NDArray[np.str_]:
    """[height,width], with the south first."""
    rows = drawing.split()
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise faulty("terrain", f"Row {number} is not as long as the first.")
        if strange := set(row) - {GROUND, CLIFF, VOID}:
            raise faulty("terrain", f"Row {number} has {min(strange)!r}. Use `.`, `^` and `#`.")
    if not (MIN_CELLS <= len(rows) <= MAX_CELLS and MIN_CELLS <= len(rows[0]) <= MAX_CELLS):
        raise faulty("terrain", f"Each side must be {MIN_CELLS} to {MAX_CELLS} cells long.")
    return np.array([list(row) for row in reversed(rows)])


def _waypoints(passable: NDArray[np.bool_]) -> Waypoints:
    cells = np.flatnonzero(passable)
    waypoints = np.repeat(np.arange(passable.size, dtype=np.int16)[:, None], passable.size, 1)
    graph = _neighbours(passable, cells)
    next_cells = dijkstra(graph, directed=False, indices=cells, return_predecessors=True)[1]
    _straighten(passable, cells, next_cells, waypoints)
    return waypoints


def _is_rectangle(passable: NDArray[np.bool_]) -> bool:
    rows, columns = np.nonzero(passable)
    return not len(rows) or bool(len(rows) == (np.ptp(rows) + 1) * (np.ptp(columns) + 1))


def _neighbours(passable: NDArray[np.bool_], cells: NDArray[np.int64]) -> Any:
    """The graph of steps between cells. A diagonal one cuts no corner."""
    flat, width = passable.reshape(-1), passable.shape[1]
    starts, ends, lengths = [], [], []
    for across, up in ((1, 0), (0, 1), (1, 1), (-1, 1)):
        free = cells[
            flat[cells + across] & flat[cells + up * width] & flat[cells + across + up * width]
        ]
        starts.append(free)
        ends.append(free + across + up * width)
        lengths.append(np.full(len(free), np.hypot(across, up)))
    edges = np.concatenate(starts), np.concatenate(ends)
    return coo_array((np.concatenate(lengths), edges), shape=(flat.size, flat.size)).tocsr()


@numba.njit(cache=True)
def _straighten(
    passable: NDArray[np.bool_],
    cells: NDArray[np.int64],
    next_cells: NDArray[np.int32],
    waypoints: Waypoints,
) -> None:
    """Follow each shortest path for as long as it stays in plain view."""
    in_view = np.zeros((passable.size, passable.size), np.bool_)
    for start in cells:
        for end in cells[cells >= start]:
            in_view[start, end] = in_view[end, start] = _in_view(passable, start, end)
    for row, goal in enumerate(cells):
        for start in cells:
            cell = next_cells[row, start]
            if cell >= 0 and not in_view[start, goal]:
                while in_view[start, next_cells[row, cell]]:
                    cell = next_cells[row, cell]
                waypoints[goal, start] = cell


@numba.njit(cache=True)
def _in_view(passable: NDArray[np.bool_], start: int, end: int) -> bool:
    start_y, start_x = divmod(start, passable.shape[1])
    end_y, end_x = divmod(end, passable.shape[1])
    samples = 2 * max(abs(end_x - start_x), abs(end_y - start_y))
    for sample in range(1, samples):
        x = start_x + 0.5 + (end_x - start_x) * sample / samples
        y = start_y + 0.5 + (end_y - start_y) * sample / samples
        for across in (-CLEARANCE, CLEARANCE):
            for up in (-CLEARANCE, CLEARANCE):
                if not passable[int(y + up), int(x + across)]:
                    return False
    return True
