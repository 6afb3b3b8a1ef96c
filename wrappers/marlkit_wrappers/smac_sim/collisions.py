"""Bodies that overlap push each other apart."""

from marlkit_wrappers.smac_sim.basics import compiled, contact, inlined, length
from marlkit_wrappers.smac_sim.crowd import Crowd
from marlkit_wrappers.smac_sim.records import Layout, Unit, Units
from marlkit_wrappers.smac_sim.walls import shift

HARDEST_PUSH = 0.4
SENIORITY = 0.6
"""Between moving friends, the blame of the one created later is scaled by this."""
LEAST_BLAME = 0.01


@inlined
def separate(units: Units, layout: Layout, crowd: Crowd, index: int) -> None:
    """Undo the overlaps of a unit with its neighbours."""
    unit = units[index]
    unit.shifted = False
    for place in range(crowd.counts[index]):
        other = units[crowd.near[index, place]]
        x, y, touching = unit.x - other.x, unit.y - other.y, contact(unit, other)
        if x * x + y * y < touching**2 - 1e-6 and unit.health > 0 and other.health > 0:
            apart = length(x, y)
            x, y = (x / apart, y / apart) if apart > 0 else (1.0, 0.0)
            depth = min(touching - apart, HARDEST_PUSH)
            own = depth * _share(unit, other, x, y)
            if own > 0:
                shift(unit, layout, x * own, y * own)
            if own < depth:
                shift(other, layout, x * (own - depth), y * (own - depth))


@compiled
def _share(unit: Unit, other: Unit, x: float, y: float) -> float:
    """How much of the overlap `unit` undoes, by moving in direction (x, y)."""
    if other.planted or other.side != unit.side:
        return 1.0
    if unit.planted or (unit.pace and not other.pace):
        return 0.0
    # Each is to blame for the speed at which it ran into the other.
    own = max(-unit.facing_x * x - unit.facing_y * y, 0.0) * unit.pace + LEAST_BLAME
    theirs = max(other.facing_x * x + other.facing_y * y, 0.0) * other.pace + LEAST_BLAME
    own *= SENIORITY if unit.rank > other.rank else 1 / SENIORITY
    return float(own / (own + theirs))
