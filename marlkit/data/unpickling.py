"""An unpickler for tensors, numpy's numbers and plain containers.

Every allowed global resolves to a substitute in this package, so a pickle imports nothing and
calls nothing that trusts its arguments.
"""

import io
import pickle
import pickletools
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.core.errors import MarlkitError
from marlkit.data.pickled_numpy import NUMPY_GLOBALS

STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


class PickledTensor:
    """Wraps a tensor, whose own `__setstate__` and `__setitem__` a pickle could otherwise call."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __setstate__(self, state: object) -> NoReturn:
        raise pickle.UnpicklingError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        # numpy has no bfloat16.
        tensor = self.tensor.float() if self.tensor.dtype == torch.bfloat16 else self.tensor
        return np.array(tensor.numpy(), dtype, copy=copy)


class _OrderedDict(dict[Any, Any]):
    def __setstate__(self, state: object) -> None:
        """Discard the attributes: a state dict's `_metadata` holds only module versions."""


class TensorUnpickler(pickle.Unpickler):
    """Reads one pickle. The caller then fills `storages`, which its tensors are views of.

    Args:
        stream: Positioned at the pickle. It is left at the byte after it.
        max_storage_bytes: The size of the file, which the storages together cannot exceed.
        check_size: Raises if a tensor of that many bytes is too large.
    """

    def __init__(
        self, stream: io.BytesIO, max_storage_bytes: int, check_size: Callable[[int], None]
    ) -> None:
        super().__init__(io.BytesIO(_read_pickle_bytes(stream)))
        self.storages: dict[str, Tensor] = {}
        self._remaining_bytes, self._check_size = max_storage_bytes, check_size
        self._functions: dict[str, Callable[..., object]] = NUMPY_GLOBALS | {
            "collections.OrderedDict": _OrderedDict,
            "torch._utils._rebuild_tensor_v2": self._rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda tensor, _requires_grad, _hooks: tensor,
            # Protocol 2 stores bytes as these calls. The cache bounds the memory of repeated ones.
            "_codecs.encode": cache(lambda text, _codec: text.encode("latin1")),
            "__builtin__.bytes": lambda: b"",
        }

    def find_class(self, module: str, name: str) -> object:
        qualified_name = f"{module}.{name}"
        if qualified_name in STORAGE_DTYPES:
            return STORAGE_DTYPES[qualified_name]
        if qualified_name not in self._functions:
            raise MarlkitError(
                f"it holds objects that only its own code can load, such as "
                f"{qualified_name[:100]!r}. Save only tensors and plain containers: for a module, "
                "torch.save(module.state_dict(), path)"
            )
        # A new object, because a pickle can set attributes on whatever it is given.
        return partial(self._functions[qualified_name])

    def persistent_load(self, identifier: Any) -> PickledTensor:
        """Allocate a storage on the CPU, whichever device it was saved from."""
        _kind, dtype, key, _device, element_count = identifier[:5]
        view = identifier[5] if len(identifier) > 5 else None
        if key not in self.storages:
            self._remaining_bytes -= dtype.itemsize * int(element_count)
            if self._remaining_bytes < 0:
                raise pickle.UnpicklingError
            self.storages[key] = torch.empty(int(element_count), dtype=dtype, device="cpu")
        storage = self.storages[key]
        if (storage.dtype, len(storage)) != (dtype, element_count):
            raise pickle.UnpicklingError
        if view is not None:
            _view_key, offset, view_length = view
            storage = storage.narrow(0, offset, view_length)
        return PickledTensor(storage)

    def _rebuild_tensor(
        self,
        storage: PickledTensor,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        _requires_grad: bool,
        _hooks: object,
    ) -> PickledTensor:
        # `as_strided` allocates nothing, and raises for an element outside the storage.
        tensor = storage.tensor.as_strided(shape, strides, storage.tensor.storage_offset() + offset)
        # With a stride of 0, a view can be far larger than its storage.
        self._check_size(4 * tensor.numel())
        return PickledTensor(tensor)


def _read_pickle_bytes(stream: io.BytesIO) -> bytes:
    """Parse one pickle without running it: `Unpickler` allocates any declared length or index."""
    start = stream.tell()
    for opcode_count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if opcode.name.endswith("PUT") and int(argument or 0) > opcode_count:
            raise pickle.UnpicklingError
    return stream.getvalue()[start : stream.tell()]
