"""Walking to a goal or a target, along the terrain's shortest ways."""

from marlkit_wrappers.smac_sim.basics import compiled, inlined, length
from marlkit_wrappers.smac_sim.crowd import Crowd, find_neighbours
from marlkit_wrappers.smac_sim.records import FLYING, NOBODY, Battle, Layout, Unit, Units
from marlkit_wrappers.smac_sim.steering import steer
from marlkit_wrappers.smac_sim.terrain import Waypoints
from marlkit_wrappers.smac_sim.walls import shift

STEERING_PERIOD = 2
"""Units move in every loop. They choose a direction, and collide, once in so many."""
PROGRESS_RATE = 0.3
"""How quickly a unit's `progress` follows its latest strides."""


@inlined
def plan_way(
    units: Units, battle: Battle, layout: Layout, waypoints: Waypoints, crowd: Crowd, index: int
) -> None:
    """Find a unit's neighbours, and set its facing and stride for the next loops."""
    unit, crowd.counts[index] = units[index], 0
    moving = _is_on_the_move(unit)
    if moving or unit.shifted:
        find_neighbours(crowd, len(units), index)
    if moving:
        left = _set_course(units, layout, waypoints, index)
        steer(units, crowd, battle, index, left)


@inlined
def advance(units: Units, layout: Layout, waypoints: Waypoints, index: int) -> None:
    """One loop of a unit's legs, or wings."""
    unit = units[index]
    if _is_on_the_move(unit):
        if not unit.pace:
            _set_course(units, layout, waypoints, index)
    elif unit.pace:
        unit.pace = unit.stride = max(unit.pace - unit.acceleration, 0.0) * (unit.health > 0)
        unit.detour = 0
    if unit.pace:
        shift(unit, layout, unit.facing_x * unit.stride, unit.facing_y * unit.stride)


@compiled
def _is_on_the_move(unit: Unit) -> bool:
    has_order = (unit.target != NOBODY) | (unit.has_goal != 0)
    return bool(has_order & (unit.planted == 0) & (unit.health > 0))


@inlined
def _set_course(units: Units, layout: Layout, waypoints: Waypoints, index: int) -> float:
    """Face where the unit would go if it were alone, and return how far it has to go."""
    unit = units[index]
    _note_progress(unit)
    unit.pace = unit.stride = min(unit.pace + STEERING_PERIOD * unit.acceleration, unit.speed)
    x, y, short = unit.goal_x, unit.goal_y, 0.0
    if unit.target != NOBODY:
        target = units[unit.target]
        x, y, short = target.x, target.y, unit.range + unit.radius + target.radius
    if len(waypoints) and unit.moves != FLYING:
        x, y = _next_stop(unit, layout, waypoints, x, y)
    left = length(x - unit.x, y - unit.y)
    if left <= unit.pace and (x, y) == (unit.goal_x, unit.goal_y):
        unit.has_goal = False
    if left > 0:
        unit.wish_x, unit.wish_y = (x - unit.x) * (1 / left), (y - unit.y) * (1 / left)
    unit.facing_x, unit.facing_y = unit.wish_x, unit.wish_y
    return float(max(left - short, unit.pace))


@compiled
def _note_progress(unit: Unit) -> None:
    gained = (unit.x - unit.last_x) * unit.wish_x + (unit.y - unit.last_y) * unit.wish_y
    change = PROGRESS_RATE * (gained / (STEERING_PERIOD * unit.speed) - unit.progress)
    unit.progress = unit.progress + change if unit.pace else 1.0
    unit.last_x, unit.last_y = unit.x, unit.y


@compiled
def _next_stop(
    unit: Unit, layout: Layout, waypoints: Waypoints, x: float, y: float
) -> tuple[float, float]:
    """Where to head for, to reach a point."""
    width = layout.width
    if 0 <= x < width and 0 <= y < layout.height:
        goal = int(y) * width + int(x)
        cell = waypoints[unit.moves, goal, int(unit.y) * width + int(unit.x)]
        if cell != goal:
            return cell % width + 0.5, cell // width + 0.5
    return x, y
