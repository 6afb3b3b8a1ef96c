"""The random generator of the compiled environments: a record's `generator`, of type u8."""

from typing import Any

import numba
import numpy as np


@numba.njit(cache=True)
def chance(world: Any) -> float:
    """A uniform number in [0, 1) by SplitMix64, whose whole state fits in a snapshot."""
    world.generator += np.uint64(0x9E3779B97F4A7C15)
    bits = world.generator
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
