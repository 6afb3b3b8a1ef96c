"""Standard normal numbers, in loops that vectorise.

Drawing them is much of a certificate's work. NumPy takes eight times as long, and torch's CPU
generator keeps only 32 bits of a seed, so that its streams can collide and be guessed.
"""

import math

import numpy as np
from numpy.typing import NDArray

from marlkit.core.vectorised import compiled, polynomial

LANES = 128

# Taylor coefficients, highest first. On the ranges used they are exact to float32's precision.
_ATANH = tuple(np.float32(2 / power) for power in (9, 7, 5, 3, 1))
_SINE = tuple(np.float32((-1) ** (n // 2) / math.factorial(n)) for n in (11, 9, 7, 5, 3, 1))
_COSINE = tuple(np.float32((-1) ** (n // 2) / math.factorial(n)) for n in (12, 10, 8, 6, 4, 2, 0))
_ROOT_HALF_BITS = np.float32(0.5**0.5).view(np.int32)


def standard_normal(count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    words = np.empty((-(-count // (2 * LANES)), LANES), np.uint64)
    sfc64(rng.bit_generator.random_raw((3, LANES)), words)
    halves = words.view(np.int32).reshape(2, -1)
    box_muller(halves[0], halves[1])
    return halves.view(np.float32).reshape(-1)[:count]


@compiled()
def sfc64(states: NDArray[np.uint64], words: NDArray[np.uint64]) -> None:
    """Fill each column of `words` from NumPy's SFC64 generator, started at `states [3,LANES]`."""
    first, second, third = states[0].copy(), states[1].copy(), states[2].copy()
    for counter in range(len(words)):
        row = words[counter]
        for lane in range(len(row)):
            b, c = second[lane], third[lane]
            row[lane] = word = first[lane] + b + np.uint64(counter)
            first[lane] = b ^ (b >> np.uint64(11))
            second[lane] = c + (c << np.uint64(3))
            third[lane] = ((c << np.uint64(24)) | (c >> np.uint64(40))) + word


@compiled()
def box_muller(first: NDArray[np.int32], second: NDArray[np.int32]) -> None:
    """Overwrite each pair of random words with the bits of two standard normals, up to 6.6.

    The logarithm, sine and cosine are polynomials, because only those vectorise.
    """
    one = np.float32(1)
    for index in range(len(first)):
        # 31 bits give a uniform number in (0, 1], and the last gives the half of the circle.
        word = first[index]
        uniform = (np.float32(np.int32(word & 0x7FFFFFFF)) + np.float32(0.5)) * np.float32(2.0**-31)
        pattern = np.float32(uniform).view(np.int32)
        exponent = np.int32(np.int32(pattern - _ROOT_HALF_BITS) >> 23)
        mantissa = np.int32(pattern - (exponent << 23)).view(np.float32)
        ratio = (mantissa - one) / (mantissa + one)
        log = np.float32(exponent) * np.float32(math.log(2)) + ratio * polynomial(
            _ATANH, ratio * ratio
        )
        radius = np.sqrt(np.float32(-2) * log)
        radius = -radius if word < 0 else radius
        angle = np.float32(second[index]) * np.float32(math.pi * 2.0**-32)
        first[index] = np.float32(radius * polynomial(_COSINE, angle * angle)).view(np.int32)
        second[index] = np.float32(radius * angle * polynomial(_SINE, angle * angle)).view(np.int32)
