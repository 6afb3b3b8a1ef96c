"""Health, shields and energy: hits, splash, healing and regeneration."""

from marlkit_wrappers.smac_sim.basics import compiled, distance, length
from marlkit_wrappers.smac_sim.orders import can_target
from marlkit_wrappers.smac_sim.records import LOOPS_PER_SECOND, Battle, Unit, Units

LEAST_DAMAGE = 0.5
SHIELD_DELAY, SHIELD_RATE = 10 * LOOPS_PER_SECOND, 2 / LOOPS_PER_SECOND


@compiled
def recover(unit: Unit, battle: Battle) -> None:
    """Catch up on regeneration. Whatever changes a unit's health, shield or energy calls this."""
    loops, unit.recovered_at = battle.loop - unit.recovered_at, battle.loop
    if unit.health > 0:
        unit.health = min(unit.health + loops * unit.regeneration, unit.max_health)
        unit.energy = min(unit.energy + loops * unit.energy_regeneration, unit.max_energy)
        unhurt = min(max(battle.loop - unit.hurt_at - SHIELD_DELAY, 0), loops)
        unit.shield = min(unit.shield + unhurt * SHIELD_RATE, unit.max_shield)


@compiled
def heal(unit: Unit, patient: Unit, battle: Battle) -> None:
    recover(unit, battle)
    recover(patient, battle)
    amount = min(unit.heal_rate, patient.max_health - patient.health)
    if amount * unit.heal_cost > unit.energy:
        amount = unit.energy / unit.heal_cost
    patient.health = min(patient.health + amount, patient.max_health)
    unit.energy = max(unit.energy - amount * unit.heal_cost, 0.0)


@compiled
def land_hits(units: Units, battle: Battle, index: int, due: int) -> None:
    """Deal the hits that are due by that loop. Missiles and beams outlive their unit."""
    unit = units[index]
    while unit.hits_left and unit.hit_at <= due:
        unit.hits_left -= 1
        unit.hit_at += unit.hit_interval
        if unit.beam_length:
            _burn(units, battle, index)
        elif unit.missile_speed or unit.health > 0:
            _hurt(units, battle, index, unit.hit_target)


@compiled
def explode_the_dead(units: Units, battle: Battle) -> None:
    """Set off each unit that has died with its blast unspent, and those that this kills."""
    index = 0
    while index < len(units):
        unit = units[index]
        if unit.health <= 0 and unit.blast:
            for number in range(len(units)):
                other = units[number]
                if can_target(unit, other) and distance(unit, other) <= unit.blast + other.radius:
                    _hurt(units, battle, index, number)
            unit.blast, index = 0.0, 0
        else:
            index += 1


@compiled
def _burn(units: Units, battle: Battle, index: int) -> None:
    """A beam hits its target wherever that has gone, and all foes that touch its strip."""
    unit = units[index]
    for number in range(len(units)):
        other = units[number]
        x, y = other.x - unit.hit_x, other.y - unit.hit_y
        beyond = max(abs(x * unit.sweep_x + y * unit.sweep_y) - unit.beam_length, 0.0)
        off = length(beyond, x * unit.sweep_y - y * unit.sweep_x) - other.radius
        if (number == unit.hit_target or off <= unit.beam_width) and can_target(unit, other):
            _hurt(units, battle, index, number)


@compiled
def _hurt(units: Units, battle: Battle, attacker: int, victim: int) -> None:
    """Shields have no armour."""
    unit, target = units[attacker], units[victim]
    if target.health <= 0:
        return
    recover(target, battle)
    damage = unit.damage + (unit.bonus if target.traits & unit.bonus_against else 0.0)
    absorbed = min(damage, target.shield)
    target.shield -= absorbed
    if damage > absorbed:
        wound = max(damage - absorbed - target.armour, 0.0 if absorbed else LEAST_DAMAGE)
        target.health = max(target.health - wound, 0.0)
    target.hurt_at, target.attacker = battle.loop, attacker
    if target.side:
        battle.alarm_at = battle.loop
