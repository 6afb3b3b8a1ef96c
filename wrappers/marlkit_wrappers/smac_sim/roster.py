"""A scenario as the kernel's records: each unit's figures, and its place at the start."""

import math
from itertools import chain
from typing import Any, get_args

import numpy as np

from marlkit_wrappers.smac_sim import records
from marlkit_wrappers.smac_sim.records import (
    LOOPS_PER_SECOND,
    NEVER,
    NOBODY,
    OVERLAP,
    UNIT,
    Unit,
    Units,
)
from marlkit_wrappers.smac_sim.scenario import Point, Scenario, faulty, headcount
from marlkit_wrappers.smac_sim.terrain import Terrain
from marlkit_wrappers.smac_sim.units import Healing, Moves, UnitKind, Weapon

TRAITS = {"light": records.LIGHT, "armoured": records.ARMOURED, "biological": records.BIOLOGICAL}
LEAST_SCAN, SCAN_MARGIN = 5.0, 0.5
SPAWN_REACH = 16
"""A group spreads at most this far from its point."""


def muster(scenario: Scenario, terrain: Terrain) -> Units:
    """The allies in SMAC's order, and then the enemies in the order of their creation."""
    plan, names = scenario.plan, list(scenario.kinds)
    placed: list[Units] = []
    for side, (field, army) in enumerate((("allies", plan.allies), ("enemies", plan.enemies))):
        types = plan.enemy_types if side and plan.enemy_types else names
        for index, group in enumerate(army):
            units = np.repeat(_recruit(scenario.kinds[group.unit]), group.count)
            units["side"], units["kind"] = side, names.index(group.unit)
            units["type_bit"] = types.index(group.unit)
            _pack(units, group.at, placed, terrain, f"{field}[{index}].at")
            placed.append(units)
    roster = np.concatenate(placed)
    roster["rank"] = np.arange(len(roster))
    allies, enemies = np.split(roster, [headcount(plan.allies)])
    allies[:] = allies[np.lexsort((allies["y"], allies["x"], allies["kind"]))]
    _give_goals(scenario, enemies, terrain)
    return roster


def _recruit(kind: UnitKind) -> Units:
    figures = {
        "health": kind.health,
        "max_health": kind.health,
        "shield": kind.shield,
        "max_shield": kind.shield,
        "armour": kind.armour,
        "radius": kind.radius,
        "regeneration": kind.regeneration / LOOPS_PER_SECOND,
        "speed": kind.speed / LOOPS_PER_SECOND,
        "acceleration": kind.acceleration / LOOPS_PER_SECOND**2,
        "moves": get_args(Moves).index(kind.moves),
        "traits": sum(TRAITS[trait] for trait in set(kind.traits)),
        "cooldown_scale": kind.cooldown_scale,
        "facing_y": -1,
        **(_weapon_figures(kind.weapon) if kind.weapon else {}),
        **(_healing_figures(kind.healing) if kind.healing else {}),
        **dict.fromkeys(("target", "attacker"), NOBODY),
        **dict.fromkeys(("strikes_at", "hurt_at"), NEVER),
        "last_action": -1,
    }
    unit = np.zeros(1, UNIT)
    for name, value in figures.items():
        unit[name] = value
    return unit


def _weapon_figures(weapon: Weapon) -> dict[str, float]:
    beam = weapon.beam
    return {
        "damage": weapon.damage,
        "bonus": weapon.bonus,
        "bonus_against": TRAITS.get(weapon.bonus_against or "", 0),
        "range": weapon.range,
        "scan": max(weapon.range, LEAST_SCAN) + SCAN_MARGIN,
        "slop": weapon.slop,
        "period": weapon.period * LOOPS_PER_SECOND,
        "wind_up": _loops(weapon.wind_up),
        "backswing": _loops(weapon.backswing),
        "hits": weapon.hits,
        "hit_interval": _loops(weapon.hit_interval),
        "hits_air": weapon.hits_air,
        "turret": weapon.turret,
        "missile_speed": (weapon.missile_speed or 0) / LOOPS_PER_SECOND,
        "beam_length": beam.half_length if beam else 0,
        "beam_width": beam.half_width if beam else 0,
        "beam_delay": _loops(beam.delay) if beam else 0,
        "blast": weapon.blast,
    }


def _healing_figures(healing: Healing) -> dict[str, float]:
    return {
        "heal_rate": healing.rate / LOOPS_PER_SECOND,
        "heal_cost": healing.cost,
        "range": healing.range,
        "scan": healing.scan,
        "energy": healing.energy,
        "max_energy": healing.max_energy,
        "energy_regeneration": healing.energy_regeneration / LOOPS_PER_SECOND,
    }


def _loops(seconds: float) -> int:
    return math.ceil(seconds * LOOPS_PER_SECOND)


def _pack(units: Units, point: Point, placed: list[Units], terrain: Terrain, field: str) -> None:
    """Put each of a group on the free spot that is nearest to `point`.

    The spots are half a body apart. Among equals the first is south, and the rest follow east.
    """
    moves, radius = units[0]["moves"], units[0]["radius"]
    if not _is_open(terrain, moves, *np.array(point)):
        raise faulty(field, f"The unit cannot stand at {list(point)}.")
    spacing, reach = radius - OVERLAP / 2, radius - OVERLAP
    most = int(SPAWN_REACH / spacing)
    across, up = np.mgrid[-most : most + 1, -most : most + 1].reshape(2, -1)
    order = np.lexsort((np.arctan2(across, -up) % math.tau, across**2 + up**2))
    x, y = point[0] + spacing * across[order], point[1] + spacing * up[order]
    corners = [(x + east, y + north) for east in (-reach, reach) for north in (-reach, reach)]
    free = np.all([_is_open(terrain, moves, *spot) for spot in [(x, y), *corners]], 0)

    def occupy(other: Unit) -> None:
        free[np.hypot(x - other["x"], y - other["y"]) < reach + other["radius"] - 1e-9] = False

    for other in chain(*placed):
        occupy(other)
    for unit in units:
        spot = free.argmax()
        if not free[spot]:
            raise faulty(field, f"There is no room for the group around {list(point)}.")
        unit["x"], unit["y"] = x[spot], y[spot]
        occupy(unit)


def _is_open(terrain: Terrain, moves: Any, x: Any, y: Any) -> Any:
    _, height, width = terrain.open.shape
    return terrain.open[moves, y.clip(0, height - 1).astype(int), x.clip(0, width - 1).astype(int)]


def _give_goals(scenario: Scenario, enemies: Units, terrain: Terrain) -> None:
    plan = scenario.plan
    for field, point in (("goal", plan.goal), ("goal_end", plan.goal_end)):
        if point and not _is_open(terrain, records.STRIDING, *np.array(point)):
            raise faulty(field, f"There is no ground at {list(point)}.")
    if plan.order != "attack-move":
        enemies["goal_x"], enemies["goal_y"] = enemies["x"], enemies["y"]
        return
    # An army keeps its shape on the march, where there is ground for that.
    goal = plan.destination
    x, y = (enemies[axis] - enemies[axis].mean() + at for axis, at in zip("xy", goal, strict=True))
    fits = _is_open(terrain, enemies["moves"], x, y)
    enemies["goal_x"], enemies["goal_y"] = np.where(fits, x, goal[0]), np.where(fits, y, goal[1])
    enemies["has_goal"] = True
