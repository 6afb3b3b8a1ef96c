"""How enemies choose targets. The rules were inferred from recordings of the real game."""

import math

from marlkit_wrappers.smac_sim.basics import compiled, gap, inlined, length
from marlkit_wrappers.smac_sim.orders import aim, can_target
from marlkit_wrappers.smac_sim.records import (
    NEVER,
    NOBODY,
    Battle,
    Layout,
    Unit,
    Units,
)

SCAN_PERIOD = 8
"""All enemies scan in the same loop."""
PURSUIT = 2.75
"""A threat, and the present target, count this far beyond the scan's range."""
HELP_RADIUS = 4.0
STRAY = 1.0
"""An idle unit goes back to a goal that is farther than this."""


@inlined
def choose_targets(units: Units, battle: Battle, layout: Layout) -> None:
    if battle.alarm_at == battle.loop:
        _raise_alarms(units, battle, layout)
    if (battle.loop + battle.scan_phase) % SCAN_PERIOD == 0:
        _scan_all(units, layout)


@compiled
def _raise_alarms(units: Units, battle: Battle, layout: Layout) -> None:
    for index in range(layout.allies, len(units)):
        if units[index].hurt_at == battle.loop:
            _raise_alarm(units, layout, index)


@compiled
def _scan_all(units: Units, layout: Layout) -> None:
    for index in range(layout.allies, len(units)):
        unit = units[index]
        if unit.health <= 0:
            continue
        if unit.max_energy:
            _find_patient(units, layout, index)
        else:
            _scan(units, layout, index, NOBODY)
        if unit.target != NOBODY or not unit.has_goal:
            unit.has_goal = length(unit.goal_x - unit.x, unit.goal_y - unit.y) > STRAY


@compiled
def _raise_alarm(units: Units, layout: Layout, index: int) -> None:
    """A unit that is hurt looks round at once, and so do its neighbours with nothing in range."""
    victim = units[index]
    attacker = victim.attacker
    for number in range(layout.allies, len(units)):
        unit = units[number]
        if unit.health <= 0 or not can_target(unit, units[attacker]):
            continue
        if number == index and (unit.target == NOBODY or units[unit.target].health <= 0):
            aim(unit, attacker)
        elif number == index or (gap(unit, victim) <= HELP_RADIUS and not _in_range(units, unit)):
            _scan(units, layout, number, attacker)


@compiled
def _scan(units: Units, layout: Layout, index: int, attacker: int) -> None:
    """Threats come first, then the target already under attack, and then the nearest.

    A threat is a healer, or an ally whose order is to attack this very unit.
    """
    unit = units[index]
    best, best_standing, best_gap = NOBODY, -1, math.inf
    for number in range(layout.allies):
        ally = units[number]
        if not can_target(unit, ally):
            continue
        apart, is_target = gap(unit, ally), number == unit.target
        threatens = ally.target == index or ally.max_energy > 0
        reach = unit.scan + (PURSUIT if threatens or is_target else 0.0)
        if apart > reach and number != attacker and not layout.hunts:
            continue
        held = is_target and unit.engaged and (apart <= unit.range or unit.strikes_at != NEVER)
        standing = 2 * threatens + held
        if standing > best_standing or (standing == best_standing and apart < best_gap):
            best, best_standing, best_gap = number, standing, apart
    aim(unit, best)


@compiled
def _find_patient(units: Units, layout: Layout, index: int) -> None:
    """A healer finishes with one patient, and then takes the nearest."""
    unit = units[index]
    if unit.target == NOBODY:
        best, best_gap = NOBODY, unit.scan
        for number in range(layout.allies, len(units)):
            if can_target(unit, units[number]) and gap(unit, units[number]) < best_gap:
                best, best_gap = number, gap(unit, units[number])
        aim(unit, best)


@compiled
def _in_range(units: Units, unit: Unit) -> bool:
    if unit.target == NOBODY or units[unit.target].health <= 0:
        return False
    return bool(gap(unit, units[unit.target]) <= unit.range)
