"""A unit's attack: it turns, winds up, strikes, swings back and cools down."""

import math

from marlkit_wrappers.randomness import chance
from marlkit_wrappers.smac_sim.basics import compiled, distance, gap, inlined, rotated
from marlkit_wrappers.smac_sim.damage import heal, land_hits
from marlkit_wrappers.smac_sim.orders import aim, can_target
from marlkit_wrappers.smac_sim.records import LOOPS_PER_SECOND, NEVER, NOBODY, Battle, Unit, Units

LEAST_DELAY, MOST_DELAY = -0.0625 * LOOPS_PER_SECOND, 0.125 * LOOPS_PER_SECOND
"""Each period gets a random extra between these."""
TURN, ARC = math.radians(62.5), math.radians(5.6)
"""A unit turns this far in a loop, and attacks a target that is this near to straight ahead."""
_COS_TURN, _SIN_TURN, _COS_REACH = math.cos(TURN), math.sin(TURN), math.cos(TURN + ARC)


@compiled
def cool_down(unit: Unit, battle: Battle) -> bool:
    """Let a loop pass for a living unit's weapon, and say whether it has a target to deal with."""
    # The period runs from the moment of readiness, but only if the attack follows at once.
    runs_on = (unit.cooldown > 0) | (unit.strikes_at != NEVER)
    unit.cooldown = unit.cooldown - 1 if runs_on else 0.0
    swinging = battle.loop < unit.busy_until
    unit.planted = swinging | (unit.speed == 0)
    return bool((unit.target != NOBODY) & ((unit.cooldown <= 0) | (not swinging)))


@inlined
def fight(units: Units, battle: Battle, index: int) -> None:
    """One loop of attacking or healing the target, if it is in range."""
    unit = units[index]
    target, winding = units[unit.target], unit.strikes_at != NEVER
    if not can_target(unit, target):
        aim(unit, NOBODY)
    elif gap(unit, target) > unit.range + (unit.slop if winding else 0.0):
        unit.strikes_at = NEVER
    elif unit.max_energy:
        unit.planted = True
        heal(unit, target, battle)
    else:
        unit.planted = True
        if _face(unit, target) and unit.cooldown <= 0 and not winding:
            unit.strikes_at, unit.engaged = battle.loop + unit.wind_up, True
        if unit.strikes_at == battle.loop:
            _strike(units, battle, index)


@compiled
def _face(unit: Unit, target: Unit) -> bool:
    """Turn towards the target, and say whether it can be attacked."""
    x, y, apart = target.x - unit.x, target.y - unit.y, distance(unit, target)
    if apart == 0:
        return True
    if unit.turret or unit.facing_x * x + unit.facing_y * y >= _COS_REACH * apart:
        unit.facing_x, unit.facing_y = x / apart, y / apart
        return True
    sine = math.copysign(_SIN_TURN, unit.facing_x * y - unit.facing_y * x)
    unit.facing_x, unit.facing_y = rotated(unit.facing_x, unit.facing_y, _COS_TURN, sine)
    return False


@compiled
def _strike(units: Units, battle: Battle, index: int) -> None:
    unit = units[index]
    target = units[unit.target]
    if unit.blast:
        unit.health = 0.0
        return
    unit.strikes_at, unit.busy_until = NEVER, battle.loop + unit.backswing
    unit.cooldown += unit.period + LEAST_DELAY + (MOST_DELAY - LEAST_DELAY) * chance(battle)
    # A unit has one attack under way, so what is left of the last one lands now.
    land_hits(units, battle, index, -NEVER)
    flight = math.ceil(distance(unit, target) / unit.missile_speed) if unit.missile_speed else 0
    unit.hit_target, unit.hits_left = unit.target, unit.hits
    unit.hit_at = battle.loop + flight + unit.beam_delay
    unit.hit_x, unit.hit_y = target.x, target.y
    unit.sweep_x, unit.sweep_y = -unit.facing_y, unit.facing_x
