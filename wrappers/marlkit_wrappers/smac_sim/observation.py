"""SMAC's observations, masks and state, entry for entry."""

import numpy as np
from numpy.typing import NDArray

from marlkit_wrappers.smac_sim.basics import compiled, distance, inlined
from marlkit_wrappers.smac_sim.orders import target_of
from marlkit_wrappers.smac_sim.records import (
    COMPASS,
    FIRST_MOVE,
    FIRST_TARGET,
    STOP,
    STRIDING,
    WALKING,
    Layout,
    Unit,
    Units,
)
from marlkit_wrappers.smac_sim.terrain import BORDER

SIGHT, SHOOTING_RANGE = 9.0, 6.0

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]


def sizes(units: Units, layout: Layout) -> tuple[int, int, int]:
    """The numbers of an observation's features, of the actions and of the state's features."""
    allies, bits = int(layout["allies"]), int(layout["type_bits"])
    ally, enemy = bits + int(layout["ally_shields"]), bits + int(layout["enemy_shields"])
    enemies, healers = len(units) - allies, units["max_energy"][:allies] > 0
    patients = int(np.flatnonzero(~healers)[-1]) + 1 if healers.any() else 0
    actions = FIRST_TARGET + max(enemies, patients)
    features = len(COMPASS) + enemies * (5 + enemy) + (allies - 1) * (5 + ally) + 1 + ally
    return features, actions, allies * (4 + ally + actions) + enemies * (3 + enemy)


@inlined
def is_legal(units: Units, layout: Layout, agent: int, action: int) -> bool:
    """For a living agent."""
    unit = units[agent]
    if action < FIRST_MOVE:
        return action == STOP
    if action < FIRST_TARGET:
        x, y = unit.x + COMPASS[action - FIRST_MOVE, 0], unit.y + COMPASS[action - FIRST_MOVE, 1]
        # SMAC asks the ground even for a unit that flies.
        return bool(layout.open[STRIDING if unit.moves == STRIDING else WALKING, int(y), int(x)])
    target = target_of(unit, layout, action)
    if target >= (layout.allies if unit.max_energy else len(units)):
        return False
    other = units[target]
    if other.health <= 0 or (unit.max_energy and other.max_energy):
        return False
    return distance(unit, other) <= SHOOTING_RANGE


@compiled
def observe(units: Units, layout: Layout, features: Floats, masks: Flags) -> None:
    """Fill the zeroed `features [N,O]` and `masks [N,A]`. The dead keep their zeros."""
    for agent in range(layout.allies):
        unit, row = units[agent], features[agent]
        if unit.health <= 0:
            continue
        for action in range(masks.shape[1]):
            masks[agent, action] = is_legal(units, layout, agent, action)
        for move in range(len(COMPASS)):
            row[move] = masks[agent, FIRST_MOVE + move]
        at = len(COMPASS)
        for enemy in range(len(units) - layout.allies):
            other, legal = units[layout.allies + enemy], masks[agent, FIRST_TARGET + enemy]
            at = _sighting(row, at, unit, other, legal, layout.enemy_shields, layout.type_bits)
        for ally in range(layout.allies):
            if ally != agent:
                at = _sighting(
                    row, at, unit, units[ally], True, layout.ally_shields, layout.type_bits
                )
        row[at] = unit.health / unit.max_health
        _shield_and_type(row, at + 1, unit, layout.ally_shields, layout.type_bits)


@compiled
def write_state(units: Units, layout: Layout, actions: int, state: Floats) -> None:
    """Fill the zeroed `state [S]`."""
    width, height, at = layout.width, layout.height, 0
    for index in range(len(units)):
        unit, is_ally = units[index], index < layout.allies
        shields = layout.ally_shields if is_ally else layout.enemy_shields
        place = at + 1 + is_ally
        if unit.health > 0:
            state[at] = unit.health / unit.max_health
            if is_ally:
                state[at + 1] = _readiness(unit)
            state[place] = (unit.x - width / 2) / (width - 2 * BORDER)
            state[place + 1] = (unit.y - height / 2) / (height - 2 * BORDER)
            _shield_and_type(state, place + 2, unit, shields, layout.type_bits)
        at = place + 2 + shields + layout.type_bits
    for agent in range(layout.allies):
        if units[agent].last_action >= 0:
            state[at + agent * actions + units[agent].last_action] = 1


@compiled
def _readiness(unit: Unit) -> float:
    if unit.max_energy:
        return float(unit.energy / unit.max_energy)
    return float(max(unit.cooldown, 0.0) / unit.cooldown_scale)


@inlined
def _sighting(
    row: Floats, at: int, unit: Unit, other: Unit, flag: bool, shields: bool, type_bits: int
) -> int:
    """Write what `unit` sees of `other`, and return where the next block starts."""
    if other.health > 0:
        apart = distance(unit, other)
        if apart < SIGHT:
            row[at] = flag
            row[at + 1] = apart * (1 / SIGHT)
            row[at + 2] = (other.x - unit.x) * (1 / SIGHT)
            row[at + 3] = (other.y - unit.y) * (1 / SIGHT)
            row[at + 4] = other.health / other.max_health
            _shield_and_type(row, at + 5, other, shields, type_bits)
    return at + 5 + shields + type_bits


@compiled
def _shield_and_type(row: Floats, at: int, unit: Unit, shields: bool, type_bits: int) -> None:
    if unit.max_shield:
        row[at] = unit.shield / unit.max_shield
    if type_bits:
        row[at + shields + unit.type_bit] = 1
