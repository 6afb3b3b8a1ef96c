"""`attend` and its gradient as compiled loops, which visit only the keys within reach."""

import numpy as np
from numpy.typing import NDArray

from marlkit.core.vectorised import ONE, Array, compiled, exp

Reach = NDArray[np.int64]

SUMS_IN_ANY_ORDER = {"contract", "reassoc"}
ZERO = np.float32(0)
at = np.uint64
"""Numba's handling of negative indices would keep a loop from vectorising."""


@compiled()
def _softmax(scores: Array, head: int, count: int) -> None:
    """Apart from the loops below, since `exp` must not have its sums reordered."""
    top, total = scores[head, 0], ZERO
    for age in range(count):
        top = max(top, scores[head, age])
    for age in range(count):
        scores[head, age] = exp(scores[head, age] - top)
    for age in range(count):
        total += scores[head, age]
    for age in range(count):
        scores[head, age] *= ONE / total


@compiled(fastmath=SUMS_IN_ANY_ORDER)
def forward(queries: Array, seen: Array, reach: Reach, outputs: Array, slopes: Array) -> None:
    rows, steps, width = queries.shape
    size = width // len(slopes)
    scale = np.float32(size**-0.5)
    weights = np.empty((len(slopes), reach.max() + 1), np.float32)
    total = np.empty(size, np.float32)
    for row, step, head in np.ndindex(rows, steps, len(slopes)):
        own, first = seen.shape[1] - steps + step, head * size
        count = min(int(reach[row, step]), own) + 1
        for age in range(count):
            score = ZERO
            for unit in range(size):
                column = at(first + unit)
                score += queries[row, step, column] * seen[row, at(own - age), column]
            weights[head, age] = score * scale - slopes[head] * np.float32(age)
        _softmax(weights, head, count)
        total[:] = 0
        for age in range(count):
            weight = weights[head, age]
            for unit in range(size):
                total[unit] += weight * seen[row, at(own - age), at(width + first + unit)]
        for unit in range(size):
            outputs[row, step, at(first + unit)] = total[unit]


@compiled(fastmath=SUMS_IN_ANY_ORDER)
def backward(
    queries: Array,
    seen: Array,
    reach: Reach,
    by_outputs: Array,
    by_queries: Array,
    by_seen: Array,
    slopes: Array,
) -> None:
    rows, steps, width = queries.shape
    size = width // len(slopes)
    scale = np.float32(size**-0.5)
    weights = np.empty((len(slopes), reach.max() + 1), np.float32)
    by_weights = np.empty(weights.shape[1], np.float32)
    query, given = np.empty(size, np.float32), np.empty(size, np.float32)
    total = np.empty(size, np.float32)
    for row, step, head in np.ndindex(rows, steps, len(slopes)):
        own, first = seen.shape[1] - steps + step, head * size
        count = min(int(reach[row, step]), own) + 1
        for unit in range(size):
            query[unit] = queries[row, step, at(first + unit)]
            given[unit] = by_outputs[row, step, at(first + unit)]
        for age in range(count):
            score = by_weight = ZERO
            for unit in range(size):
                score += query[unit] * seen[row, at(own - age), at(first + unit)]
                by_weight += given[unit] * seen[row, at(own - age), at(width + first + unit)]
            weights[head, age] = score * scale - slopes[head] * np.float32(age)
            by_weights[age] = by_weight
        _softmax(weights, head, count)
        mean, total[:] = ZERO, 0
        for age in range(count):
            mean += weights[head, age] * by_weights[age]
        for age in range(count):
            weight, key = weights[head, age], at(own - age)
            by_score = weight * (by_weights[age] - mean) * scale
            for unit in range(size):
                total[unit] += by_score * seen[row, key, at(first + unit)]
            for unit in range(size):
                by_seen[row, key, at(first + unit)] += by_score * query[unit]
            for unit in range(size):
                by_seen[row, key, at(width + first + unit)] += weight * given[unit]
        for unit in range(size):
            by_queries[row, step, at(first + unit)] = total[unit]
