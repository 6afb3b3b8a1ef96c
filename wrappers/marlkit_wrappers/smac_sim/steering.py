"""How a moving unit avoids others. The figures were fitted to evidence from the real game."""

import math

from marlkit_wrappers.randomness import chance
from marlkit_wrappers.smac_sim.basics import (
    Direction,
    compiled,
    contact,
    inlined,
    length,
    rotated,
)
from marlkit_wrappers.smac_sim.crowd import Crowd
from marlkit_wrappers.smac_sim.records import FLYING, NOBODY, Battle, Unit, Units

LEFT, RIGHT = 1, -1

WARNING = 4.0
"""A unit gives way to a friend that it would hit within this many loops."""
YIELD, SENIOR_YIELD = 1.15, 0.4
"""Shares of the turn that would just clear that friend. The unit created later turns less."""
KEEP_RIGHT = 0.1
"""It passes on the right unless the friend is more than this angle to that side."""
ABREAST = 0.5
"""Friends whose headings have a larger cosine than this are going the same way."""

LOOK_AHEAD = 0.5
DITHER = 0.45
"""The width of the band, dead ahead, in which the side of a detour is a matter of chance."""
WIDEST_DETOUR = math.radians(135)
STUCK = 0.4
"""A unit that makes less than this share of its speed is an obstacle."""
MELEE_RANGE = 1.0
SWERVE_COST = 0.15
"""The share of its speed that a unit loses by swerving through a right angle."""
_COS_WIDEST, _MOST_OBSTACLES = math.cos(WIDEST_DETOUR), 8


@inlined
def steer(units: Units, crowd: Crowd, battle: Battle, index: int, left: float) -> None:
    """Turn a unit that has `left` to go from its wish, as far as its neighbours make it."""
    unit = units[index]
    way_x, way_y = _give_way(units, crowd, index, unit.wish_x, unit.wish_y)
    x, y = _go_round(units, crowd, battle, index, way_x, way_y, min(left, LOOK_AHEAD))
    unit.facing_x, unit.facing_y = x, y
    unit.stride *= 1 - SWERVE_COST * (1 - x * way_x - y * way_y)


@inlined
def _give_way(units: Units, crowd: Crowd, index: int, x: float, y: float) -> Direction:
    """The direction (x, y), bent away from a friend whose path crosses it."""
    unit, best_x, best_y = units[index], x, y
    for place in range(crowd.counts[index]):
        number = crowd.near[index, place]
        other = units[number]
        to_x, to_y = other.x - unit.x, other.y - unit.y
        crosses = (other.pace > 0) & (other.facing_x * x + other.facing_y * y <= ABREAST)
        if not (crosses & (other.side == unit.side) & (to_x * x + to_y * y > 0)):
            continue
        if number != unit.target and _will_hit(unit, other, x, y):
            is_right = x * to_y - y * to_x < -KEEP_RIGHT * length(to_x, to_y)
            side = LEFT if is_right else RIGHT
            past_x, past_y = _tangent(unit, other, side)
            if side * (x * past_y - y * past_x) > 0:
                share = SENIOR_YIELD if unit.rank > other.rank else YIELD
                new_x, new_y = x + share * (past_x - x), y + share * (past_y - y)
                size = length(new_x, new_y)
                if new_x * x + new_y * y < (best_x * x + best_y * y) * size:
                    best_x, best_y = new_x / size, new_y / size
    return best_x, best_y


@inlined
def _go_round(
    units: Units, crowd: Crowd, battle: Battle, index: int, x: float, y: float, ahead: float
) -> Direction:
    """The direction (x, y), turned past whatever stands within `ahead`."""
    unit = units[index]
    number = NOBODY if unit.moves == FLYING else _obstacle(units, crowd, index, x, y, ahead)
    if number == NOBODY:
        unit.detour = 0
        return x, y
    # A melee attacker keeps to one side, and so surrounds. Others dither behind their front line.
    if not (unit.detour and unit.target != NOBODY and unit.range <= MELEE_RANGE):
        other = units[number]
        to_left = x * (other.y - unit.y) - y * (other.x - unit.x)
        if not other.pace:
            to_left += DITHER * (chance(battle) - 0.5)
        unit.detour = RIGHT if to_left >= 0 else LEFT
    for _ in range(2):
        new_x, new_y, is_free = _skirt(units, crowd, index, number, x, y, ahead)
        if is_free:
            return new_x, new_y
        unit.detour = -unit.detour
    return x, y


@compiled
def _skirt(
    units: Units, crowd: Crowd, index: int, number: int, x: float, y: float, ahead: float
) -> tuple[float, float, bool]:
    """Turn to the side of the detour, from one obstacle's tangent to the next, until free."""
    unit = units[index]
    for _ in range(_MOST_OBSTACLES):
        new_x, new_y = _tangent(unit, units[number], unit.detour)
        if x * new_x + y * new_y < _COS_WIDEST or unit.detour * (x * new_y - y * new_x) < 0:
            break
        number = _obstacle(units, crowd, index, new_x, new_y, ahead)
        if number == NOBODY:
            return new_x, new_y, True
    return x, y, False


@inlined
def _obstacle(units: Units, crowd: Crowd, index: int, x: float, y: float, ahead: float) -> int:
    """The first unit within `ahead`, in direction (x, y), that will not make way."""
    unit, first = units[index], NOBODY
    for place in range(crowd.counts[index]):
        number = crowd.near[index, place]
        other = units[number]
        to_x, to_y = other.x - unit.x, other.y - unit.y
        along, room = to_x * x + to_y * y, contact(unit, other) ** 2 - (to_x * y - to_y * x) ** 2
        # One branch, since few pass. The margins let a tangent through despite rounding.
        if (along > 1e-6) & (room > 1e-6) & _stands_firm(unit, other) & (number != unit.target):
            free = along - math.sqrt(room)
            if free < ahead:
                first, ahead = number, free
    return first


@compiled
def _stands_firm(unit: Unit, other: Unit) -> bool:
    is_stuck = (other.pace > 0) & (other.progress < STUCK)
    return bool(is_stuck | (other.pace == 0) & ((other.planted != 0) | (other.side != unit.side)))


@compiled
def _tangent(unit: Unit, other: Unit, side: int) -> Direction:
    """The direction that just clears `other` on that side."""
    to_x, to_y = other.x - unit.x, other.y - unit.y
    scale = 1 / length(to_x, to_y)
    sine = min(contact(unit, other) * scale, 1.0)
    return rotated(to_x * scale, to_y * scale, math.sqrt(1 - sine**2), side * sine)


@compiled
def _will_hit(unit: Unit, other: Unit, x: float, y: float) -> bool:
    """Within WARNING loops, if both keep their courses."""
    to_x, to_y = other.x - unit.x, other.y - unit.y
    x, y = x * unit.pace - other.facing_x * other.pace, y * unit.pace - other.facing_y * other.pace
    approach = to_x * x + to_y * y
    when = min(approach / (x * x + y * y), WARNING)
    return bool(approach > 0 and length(to_x - when * x, to_y - when * y) < contact(unit, other))
