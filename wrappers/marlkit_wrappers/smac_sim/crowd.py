"""Who is near whom, so that steering and collisions need not look at every pair."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from marlkit_wrappers.smac_sim.basics import compiled
from marlkit_wrappers.smac_sim.records import MAX_UNITS, Unit

NEAR = 0.6
"""Units farther apart than this, edge to edge, do not steer round each other, or collide."""
MOST_NEIGHBOURS = 64
_BLOCK = 32
_APART = 256.0
"""More than the width of any terrain."""

CROWD = np.dtype(
    [
        ("x", "f4", 2 * MAX_UNITS),
        ("y", "f4", 2 * MAX_UNITS),
        ("reach", "f4", 2 * MAX_UNITS),
        ("counts", "u1", 2 * MAX_UNITS),
        ("near", "u1", (2 * MAX_UNITS, MOST_NEIGHBOURS)),
    ],
    align=True,
)
"""Scratch space. It holds nothing from one step to the next."""
Crowd = Any


@compiled
def enter(crowd: Crowd, unit: Unit, index: int) -> None:
    """Each way of moving has a plane of its own, and the dead are nowhere."""
    crowd.x[index] = unit.x + _APART * unit.moves if unit.health > 0 else np.nan
    crowd.y[index], crowd.reach[index] = unit.y, unit.radius + NEAR / 2


@compiled
def find_neighbours(crowd: Crowd, units: int, index: int) -> None:
    """Fill a unit's row of `near`. A block's tests become a few vector instructions."""
    x, y, reach, count = crowd.x[index], crowd.y[index], crowd.reach[index], 0
    for first in range(0, units, _BLOCK):
        bits = np.uint32(0)
        for bit in range(min(_BLOCK, units - first)):
            other = np.uint64(first + bit)
            to_x, to_y, limit = crowd.x[other] - x, crowd.y[other] - y, crowd.reach[other] + reach
            is_near = np.uint32(to_x * to_x + to_y * to_y < limit * limit)
            bits = np.uint32(bits | is_near << np.uint32(bit & 31))
        while bits and count < MOST_NEIGHBOURS:
            number = first + trailing_zeros(bits)  # type: ignore[call-arg]
            crowd.near[index, np.uint64(count)] = number
            count += number != index
            bits = np.uint32(bits & (bits - np.uint32(1)))
    crowd.counts[index] = count
