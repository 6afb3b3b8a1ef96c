"""What all battles of a scenario share, as the kernel's record."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import minimum_filter

from marlkit_wrappers.smac_sim.battle import FULL_RETURN, KILL_REWARD, WIN_REWARD
from marlkit_wrappers.smac_sim.records import LAYOUT, Units
from marlkit_wrappers.smac_sim.scenario import Scenario, headcount
from marlkit_wrappers.smac_sim.terrain import Terrain

_ROOMY = 5
"""From the middle cell of an open square this wide, no shift can reach a wall."""


def lay_out(scenario: Scenario, roster: Units, terrain: Terrain) -> NDArray[Any]:
    """An array of one LAYOUT record."""
    plan = scenario.plan
    allies, enemies = np.split(roster, [headcount(plan.allies)])
    mixed = any(len(set(side["kind"])) > 1 for side in (allies, enemies))
    most = WIN_REWARD + (enemies["max_health"] + enemies["max_shield"] + KILL_REWARD).sum()
    layout = np.zeros(1, LAYOUT)
    layout["allies"], layout["type_bits"] = len(allies), len(scenario.kinds) if mixed else 0
    layout["limit"] = plan.limit
    layout["ally_shields"] = allies["max_shield"].any()
    layout["enemy_shields"] = enemies["max_shield"].any()
    layout["reward_scale"], layout["hunts"] = FULL_RETURN / most, plan.order == "hunt"
    layout["has_blasts"] = roster["blast"].any()
    _, height, width = terrain.open.shape
    layout["height"], layout["width"] = height, width
    layout["open"][0, :, :height, :width] = terrain.open
    layout["roomy"][0, :, :height, :width] = minimum_filter(terrain.open, (1, _ROOMY, _ROOMY))
    if plan.goal_end:
        span = np.subtract(plan.goal_end, plan.destination)
        layout["goal_span_x"], layout["goal_span_y"] = span
    return layout
