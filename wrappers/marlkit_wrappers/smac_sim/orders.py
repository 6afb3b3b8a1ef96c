"""What an action tells a unit, and which targets the game accepts."""

from marlkit_wrappers.smac_sim.basics import compiled
from marlkit_wrappers.smac_sim.records import (
    BIOLOGICAL,
    COMPASS,
    FIRST_MOVE,
    FIRST_TARGET,
    FLYING,
    NEVER,
    NOBODY,
    Layout,
    Unit,
    Units,
)

MOVE_LENGTH = 2.0


@compiled
def give_order(units: Units, layout: Layout, agent: int, action: int) -> None:
    unit = units[agent]
    target = NOBODY if action < FIRST_TARGET else target_of(unit, layout, action)
    # SMAC allows targets that the game rejects, such as a marauder's in the air. The last
    # order then stands.
    if target != NOBODY and not can_target(unit, units[target]):
        return
    aim(unit, target)
    unit.busy_until = 0
    unit.has_goal = FIRST_MOVE <= action < FIRST_TARGET
    if unit.has_goal:
        unit.goal_x = unit.x + MOVE_LENGTH * COMPASS[action - FIRST_MOVE, 0]
        unit.goal_y = unit.y + MOVE_LENGTH * COMPASS[action - FIRST_MOVE, 1]


@compiled
def target_of(unit: Unit, layout: Layout, action: int) -> int:
    """A healer's targets are allies."""
    return action - FIRST_TARGET + (0 if unit.max_energy else int(layout.allies))


@compiled
def can_target(unit: Unit, other: Unit) -> bool:
    if other.health <= 0:
        return False
    if unit.max_energy:
        curable = other.health < other.max_health and other.traits & BIOLOGICAL != 0
        return bool(curable and other.side == unit.side and not other.max_energy)
    return bool(other.side != unit.side and (unit.hits_air or other.moves != FLYING))


@compiled
def aim(unit: Unit, target: int) -> None:
    """Another target, or none, spoils the wind-up."""
    if target != unit.target:
        unit.target, unit.strikes_at, unit.engaged, unit.detour = target, NEVER, False, 0
