"""One battle: its start, its steps of game loops, its reward and its end."""

import numpy as np
from numpy.typing import NDArray

from marlkit_wrappers.randomness import chance
from marlkit_wrappers.smac_sim.basics import compiled, unsigned
from marlkit_wrappers.smac_sim.collisions import separate
from marlkit_wrappers.smac_sim.crowd import Crowd, enter
from marlkit_wrappers.smac_sim.damage import explode_the_dead, land_hits, recover
from marlkit_wrappers.smac_sim.movement import STEERING_PERIOD, advance, plan_way
from marlkit_wrappers.smac_sim.orders import give_order
from marlkit_wrappers.smac_sim.records import (
    LOOPS_PER_STEP,
    LOST,
    NO_OP,
    RUNNING,
    WON,
    Battle,
    Layout,
    Units,
)
from marlkit_wrappers.smac_sim.targeting import SCAN_PERIOD, choose_targets
from marlkit_wrappers.smac_sim.terrain import Waypoints
from marlkit_wrappers.smac_sim.weapons import cool_down, fight

KILL_REWARD, WIN_REWARD, FULL_RETURN = 10.0, 200.0, 20.0


@compiled
def begin(
    units: Units, battle: Battle, layout: Layout, waypoints: Waypoints, crowd: Crowd, roster: Units
) -> None:
    """Set up a battle whose generator is seeded."""
    for ally in range(layout.allies):
        units[ally] = roster[ally]
    # As in the game, each enemy in turn takes the first or the last free slot.
    first, last, share = layout.allies, len(units) - 1, chance(battle)
    for enemy in range(layout.allies, len(units)):
        at_front = chance(battle) < 0.5
        slot = first if at_front else last
        units[slot] = roster[enemy]
        units[slot].goal_x += share * layout.goal_span_x
        units[slot].goal_y += share * layout.goal_span_y
        first, last = first + at_front, last - (not at_front)
    battle.scan_phase = int(chance(battle) * SCAN_PERIOD)
    # The game has run for one loop when SMAC first looks.
    _run_loops(units, battle, layout, waypoints, crowd, 1)


@compiled
def play(
    units: Units,
    battle: Battle,
    layout: Layout,
    waypoints: Waypoints,
    crowd: Crowd,
    actions: NDArray[np.int64],
) -> float:
    """Play a step of `actions [N]`, and return the team's reward."""
    for agent in range(layout.allies):
        alive = units[agent].health > 0
        units[agent].last_action = actions[agent] if alive else NO_OP
        if alive:
            give_order(units, layout, agent, actions[agent])
    before = _worth(units, layout)
    _run_loops(units, battle, layout, waypoints, crowd, LOOPS_PER_STEP)
    battle.outcome = _outcome(units, layout)
    reward = abs(before - _worth(units, layout)) + (WIN_REWARD if battle.outcome == WON else 0.0)
    return float(reward * layout.reward_scale)


@compiled
def _run_loops(
    units: Units, battle: Battle, layout: Layout, waypoints: Waypoints, crowd: Crowd, loops: int
) -> None:
    for loop in range(loops):
        battle.loop += 1
        # A unit that dies has no later turn, so neither side may always go first.
        first, onward = (len(units) - 1, -1) if chance(battle) < 0.5 else (0, 1)
        for turn in range(len(units)):
            index = unsigned(first + onward * turn)
            if units[index].health > 0 and cool_down(units[index], battle):
                fight(units, battle, index)
            if units[index].hits_left:
                land_hits(units, battle, index, battle.loop)
        if layout.has_blasts:
            explode_the_dead(units, battle)
        choose_targets(units, battle, layout)
        if loop % STEERING_PERIOD == 0:
            for number in range(len(units)):
                enter(crowd, units[number], number)
            for turn in range(len(units)):
                plan_way(units, battle, layout, waypoints, crowd, unsigned(first + onward * turn))
        for number in range(len(units)):
            advance(units, layout, waypoints, number)
        if (loop + 1) % STEERING_PERIOD == 0:
            for turn in range(len(units)):
                separate(units, layout, crowd, unsigned(first + onward * turn))
    for unit in units:
        recover(unit, battle)


@compiled
def _worth(units: Units, layout: Layout) -> float:
    """The reward that the enemies still hold."""
    worth = 0.0
    for enemy in range(layout.allies, len(units)):
        if units[enemy].health > 0:
            worth += units[enemy].health + units[enemy].shield + KILL_REWARD
    return worth


@compiled
def _outcome(units: Units, layout: Layout) -> int:
    """Healers alone cannot fight on, and mutual destruction is no win."""
    allies_fight, enemies_fight = False, False
    for index in range(len(units)):
        if units[index].health > 0 and not units[index].max_energy:
            allies_fight |= index < layout.allies
            enemies_fight |= index >= layout.allies
    return LOST if not allies_fight else RUNNING if enemies_fight else WON
