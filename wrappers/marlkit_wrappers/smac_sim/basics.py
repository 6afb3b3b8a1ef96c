"""What all parts of the kernel use: the compiler's settings, and geometry."""

import math
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

from marlkit_wrappers.smac_sim.records import OVERLAP, Unit

Direction = tuple[float, float]

# The parts allocate nothing, so they need not count references, and only the kernel calls them.
_SETTINGS: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def compiled[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    return cast(FunctionT, numba.njit(error_model="numpy", **_SETTINGS)(function))


def inlined[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """For what runs for every unit in every loop. It lengthens compilation."""
    return cast(FunctionT, numba.njit(error_model="numpy", forceinline=True, **_SETTINGS)(function))


@compiled
def unsigned(index: float) -> int:
    """An index that is known not to count from the end, which spares Numba's test for that."""
    return np.uint32(index)  # type: ignore[return-value]


@compiled
def length(x: float, y: float) -> float:
    return math.sqrt(x * x + y * y)


@compiled
def distance(unit: Unit, other: Unit) -> float:
    """Centre to centre."""
    return length(other.x - unit.x, other.y - unit.y)


@compiled
def gap(unit: Unit, other: Unit) -> float:
    """Edge to edge."""
    return float(distance(unit, other) - unit.radius - other.radius)


@compiled
def contact(unit: Unit, other: Unit) -> float:
    """The distance at which two bodies rest against each other."""
    return float(unit.radius + other.radius - OVERLAP)


@compiled
def rotated(x: float, y: float, cosine: float, sine: float) -> Direction:
    return x * cosine - y * sine, x * sine + y * cosine
