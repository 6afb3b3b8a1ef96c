"""Functions of one float32 for compiled loops. Unlike libm's, they vectorise."""

import math
from functools import partial

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

compiled = partial(numba.njit, cache=True, nogil=True, error_model="numpy", fastmath={"contract"})

ONE = np.float32(1)
# Taylor coefficients, highest first. Up to ln(2)/2 they are exact to float32's precision.
_EXP = tuple(np.float32(1 / math.factorial(n)) for n in range(7, -1, -1))
_ROUNDER = np.float32(1.5 * 2**23)
"""Adding it rounds to an integer, and leaves that in the lowest bits."""
_LIMIT = np.float32(50)
"""Far enough from the range of subnormal numbers, which are slow."""
_LN2_HIGH, _LN2_LOW = np.float32(355 / 512), np.float32(math.log(2) - 355 / 512)


@compiled(inline="always")
def polynomial(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    total = coefficients[0]
    for index in range(1, len(coefficients)):
        total = total * x + coefficients[index]
    return total


@compiled(inline="always")
def exp(x: np.float32) -> np.float32:
    """With `x` held between −50 and 50. A NaN stays one."""
    x = _LIMIT if x > _LIMIT else x
    x = -_LIMIT if x < -_LIMIT else x
    shifted = np.float32(x * np.float32(1 / math.log(2)) + _ROUNDER)
    twos = shifted - _ROUNDER
    power = np.int32(np.int32(shifted.view(np.int32) + 127) << 23).view(np.float32)
    return power * polynomial(_EXP, x - twos * _LN2_HIGH - twos * _LN2_LOW)


@compiled(inline="always")
def sigmoid(x: np.float32) -> np.float32:
    return ONE / (ONE + exp(-x))


@compiled(inline="always")
def tanh(x: np.float32) -> np.float32:
    return np.float32(2) * sigmoid(x + x) - ONE
