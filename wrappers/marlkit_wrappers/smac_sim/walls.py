"""No unit leaves the cells that are open to it."""

import math

from marlkit_wrappers.smac_sim.basics import compiled, inlined, unsigned
from marlkit_wrappers.smac_sim.records import OVERLAP, Layout, Unit


@inlined
def shift(unit: Unit, layout: Layout, x: float, y: float) -> None:
    """Move by less than a cell, and slide along any wall in the way."""
    new_x, new_y = unit.x + x, unit.y + y
    if not layout.roomy[unit.moves, unsigned(unit.y), unsigned(unit.x)]:
        new_x, new_y = _along_walls(unit, layout, x, y)
    unit.x, unit.y, unit.shifted = new_x, new_y, True


@compiled
def _along_walls(unit: Unit, layout: Layout, x: float, y: float) -> tuple[float, float]:
    # Under a cell, so that the cell that is tested lies within the terrain's border.
    reach, cells = min(unit.radius - OVERLAP, 0.9), layout.open[unit.moves]
    new_x, new_y = unit.x + x, unit.y + y
    row = unsigned(unit.y)
    if not (cells[row, unsigned(new_x + math.copysign(reach, x))] and cells[row, unsigned(new_x)]):
        new_x = _up_to_wall(unit.x, x, reach)
    column = unsigned(new_x)
    if not (
        cells[unsigned(new_y + math.copysign(reach, y)), column] and cells[unsigned(new_y), column]
    ):
        new_y = _up_to_wall(unit.y, y, reach)
    return new_x, new_y


@compiled
def _up_to_wall(start: float, step: float, reach: float) -> float:
    """As far as the next edge of a cell allows."""
    if step > 0:
        return max(start, math.floor(start) + 1 - reach)
    return min(start, math.floor(start) + reach) if step else start
