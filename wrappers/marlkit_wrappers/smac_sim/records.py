"""The records that the kernel works on. Times are game loops, and speeds are per loop."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LOOPS_PER_SECOND = 16
LOOPS_PER_STEP = 8

NO_OP, STOP, FIRST_MOVE, FIRST_TARGET = 0, 1, 2, 6
COMPASS = np.array([[0.0, 1.0], [0.0, -1.0], [1.0, 0.0], [-1.0, 0.0]])
"""North, south, east and west: the moves, in order."""

WALKING, STRIDING, FLYING = range(3)
"""Ways to move. Units collide only with those that move their way."""
LIGHT, ARMOURED, BIOLOGICAL = 1, 2, 4
RUNNING, WON, LOST = range(3)
MAX_UNITS, MAX_CELLS = 128, 64
"""On each side, and along each edge of a terrain."""
NOBODY = -1
NEVER = -(1 << 20)
OVERLAP = 1 / 16
"""Bodies rest this far inside each other, and inside walls."""


def _record(**fields: Any) -> np.dtype[Any]:
    # Numbers of one width leave no padding, so equal records have equal bytes.
    widths = {float: "f8", int: "i8", bool: "i8"}
    return np.dtype([(name, widths.get(kind, kind)) for name, kind in fields.items()], align=True)


UNIT = _record(
    # What other units look at comes first, to share a cache line.
    x=float,
    y=float,
    health=float,
    radius=float,
    moves=int,
    side=int,  # 0 for allies, who come first
    pace=float,  # its speed now
    planted=bool,  # it stands to attack, and no friend can push it
    stride=float,  # its pace, less what it loses by swerving
    facing_x=float,
    facing_y=float,
    shield=float,
    energy=float,
    recovered_at=int,
    hurt_at=int,
    attacker=int,  # who hurt it last
    last_action=int,
    # Its order: a target, or else a goal, or else none.
    target=int,
    has_goal=bool,
    goal_x=float,
    goal_y=float,
    # Its way there.
    wish_x=float,  # the direction that it would take if no unit were in the way
    wish_y=float,
    progress=float,  # its recent speed along that, as a share of its full speed
    last_x=float,
    last_y=float,
    detour=int,  # 1 while it goes round to the left, −1 to the right
    shifted=bool,
    # Its weapon.
    cooldown=float,
    engaged=bool,  # it has begun an attack on this target
    strikes_at=int,  # the end of the wind-up, or NEVER
    busy_until=int,  # the end of the backswing
    hits_left=int,  # of the attack that is under way
    hit_at=int,
    hit_target=int,
    hit_x=float,  # the middle of a beam's strip
    hit_y=float,
    sweep_x=float,  # and its direction
    sweep_y=float,
    # What never changes. units.py explains the figures.
    rank=int,  # in the order of creation
    kind=int,
    type_bit=int,
    traits=int,
    max_health=float,
    max_shield=float,
    max_energy=float,  # above 0 for a healer alone
    armour=float,
    regeneration=float,
    energy_regeneration=float,
    speed=float,
    acceleration=float,
    cooldown_scale=float,
    range=float,
    scan=float,
    slop=float,
    damage=float,
    bonus=float,
    bonus_against=int,
    period=float,
    wind_up=int,
    backswing=int,
    hits=int,
    hit_interval=int,
    hits_air=bool,
    turret=bool,
    missile_speed=float,
    beam_length=float,
    beam_width=float,
    beam_delay=int,
    blast=float,
    heal_rate=float,
    heal_cost=float,
)

BATTLE = _record(
    generator="u8",
    loop=int,
    scan_phase=int,
    alarm_at=int,  # when an enemy was last hurt
    outcome=int,
)

LAYOUT = _record(
    allies=int,
    limit=int,
    ally_shields=bool,
    enemy_shields=bool,
    type_bits=int,
    reward_scale=float,
    has_blasts=bool,
    hunts=bool,
    goal_span_x=float,  # the enemies' goals all shift by one random share of this
    goal_span_y=float,
    width=int,
    height=int,
    open=("u1", (3, MAX_CELLS, MAX_CELLS)),  # by way of moving, y and x
    roomy=("u1", (3, MAX_CELLS, MAX_CELLS)),  # no wall is within reach of any unit in this cell
)
"""What all battles of a scenario share."""

Unit = Any
Battle = Any
Layout = Any
Units = NDArray[Any]
