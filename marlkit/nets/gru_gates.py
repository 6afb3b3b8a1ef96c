"""The gates of one GRU step, for R rows of D units, and their gradients.

`gates` and `recalls` are `[R,3D]`: the parts of the reset gate, the update gate and the candidate
that come from the input, and from the `hidden` state `[R,D]`. The loops are many and short,
because LLVM vectorises only those that touch few arrays, and each in one place.
"""

import numpy as np

from marlkit.core.vectorised import ONE, Array, compiled, sigmoid, tanh


@compiled()
def through_gates(gates: Array, recalls: Array, hidden: Array, outputs: Array) -> None:
    """It also turns `gates` into the reset gate, the update gate and the candidate themselves."""
    rows, width = hidden.shape
    # Unsigned, or Numba's handling of negative indices would keep the loops from vectorising.
    size = np.uint64(width)
    for row in range(rows):
        for unit in range(size + size):
            gates[row, unit] = sigmoid(gates[row, unit] + recalls[row, unit])
        for unit in range(size):
            third = unit + size + size
            outputs[row, unit] = tanh(gates[row, third] + gates[row, unit] * recalls[row, third])
        for unit in range(size):
            gates[row, unit + size + size] = outputs[row, unit]
        for unit in range(size):
            update, candidate = gates[row, unit + size], gates[row, unit + size + size]
            outputs[row, unit] = candidate + update * (hidden[row, unit] - candidate)


@compiled()
def back_through_gates(
    gates: Array,
    recalls: Array,
    hidden: Array,
    by_outputs: Array,
    by_gates: Array,
    by_recalls: Array,
    carried: Array,
) -> None:
    """`carried` comes with the later steps' gradient, and leaves with this one's direct part."""
    rows, width = hidden.shape
    size = np.uint64(width)
    for row in range(rows):
        for unit in range(size):
            carried[row, unit] += by_outputs[row, unit]
        for unit in range(size):
            update, candidate = gates[row, unit + size], gates[row, unit + size + size]
            replaced = carried[row, unit] * (ONE - update)
            by_gates[row, unit + size + size] = replaced * (ONE - candidate * candidate)
        for unit in range(size):
            update, candidate = gates[row, unit + size], gates[row, unit + size + size]
            change = (hidden[row, unit] - candidate) * update * (ONE - update)
            by_recalls[row, unit + size] = carried[row, unit] * change
        for unit in range(size):
            by_gates[row, unit + size] = by_recalls[row, unit + size]
            carried[row, unit] *= gates[row, unit + size]
        for unit in range(size):
            third = unit + size + size
            by_recalls[row, third] = by_gates[row, third] * gates[row, unit]
        for unit in range(size):
            third = unit + size + size
            passed = by_recalls[row, third] * recalls[row, third]
            by_gates[row, unit] = passed * (ONE - gates[row, unit])
        for unit in range(size):
            by_recalls[row, unit] = by_gates[row, unit]
