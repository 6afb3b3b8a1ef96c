"""Stand-ins for what a pickle of numpy's numbers calls.

numpy's own would trust the pickle's sizes and flags. These only view the bytes that it holds.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


class _Dtype:
    def __init__(self, code: str, *_flags: object) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])

    def view(self, content: bytes) -> NDArray[Any]:
        if self.dtype.kind not in "biuf":
            raise TypeError(self.dtype)
        return np.frombuffer(content, self.dtype)


class _Array:
    def __init__(self, *_placeholders: object) -> None:
        self._values: NDArray[Any] = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, is_fortran, content = state
        self._values = dtype.view(content).reshape(shape, order="F" if is_fortran else "C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._values, dtype, copy=copy)


def _scalar(dtype: _Dtype, content: bytes) -> object:
    return dtype.view(content).item()


NUMPY_GLOBALS: dict[str, Callable[..., object]] = {"numpy.dtype": _Dtype, "numpy.ndarray": _Array}
# numpy 2 renamed the module.
NUMPY_GLOBALS |= {
    f"numpy.{module}.multiarray.{name}": substitute
    for substitute, name in ((_scalar, "scalar"), (_Array, "_reconstruct"))
    for module in ("core", "_core")
}
