"""A GPU for machines without one: CPU tensors that say they are on it, and keep its rules.

It refuses what CUDA refuses (mixed devices, and NumPy), and notes each wait for a result.
"""

import sys
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__array__", "equal"}
SIZED_BY_DATA = {"nonzero", "masked_select", "unique", "bincount", "repeat_interleave"}
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "_parse_to"}


def is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")


def onto_gpu(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_gpu = True
    return result


def tensors_in(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, Tensor)]


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value in ("cpu", "cuda"))


class MockGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        """The names of the functions that were running, at each wait."""

    def waits_inside(self, *names):
        return [stack for stack in self.waits if set(names) & set(stack)]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        given = tensors_in(args, kwargs)
        there = [is_on_gpu(tensor) for tensor in given]
        if name == "__get__" and there[0]:
            answers = {"device": GPU, "is_cpu": False, "is_cuda": True}
            if (attribute := function.__self__.__name__) in answers:
                return answers[attribute]
        if name in ("to", "cpu"):
            return self._move(function, there[0], args, kwargs)
        if name == "numpy" and there[0]:
            assert kwargs.get("force"), "A CUDA tensor cannot become a NumPy array."
            self._wait()
            return function(*args, **kwargs).copy()
        if name in ("__getitem__", "__setitem__"):
            assert there[0] or not any(there), "A CPU tensor cannot be indexed from the GPU."
            if any(index.dtype == torch.bool and is_on_gpu(index) for index in tensors_in(args[1])):
                self._wait()
        elif any(there) and name not in MAY_MIX and not name.startswith("_fused"):
            behind = [t for t, moved in zip(given, there, strict=True) if not moved and t.ndim]
            assert not behind, f"{name} was given tensors on two devices."
        if any(there) and name in READS | SIZED_BY_DATA:
            self._wait()
        wanted = any(there) and name not in MAY_MIX
        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            wanted, kwargs["device"] = str(kwargs["device"]) != "cpu", CPU
        result = function(*args, **kwargs)
        if name in ("as_tensor", "tensor") and wanted and not any(there):
            result = result.clone()
        return onto_gpu(result) if wanted else result

    def _move(self, function, was_there, args, kwargs):
        targets = [value for value in (*args[1:], *kwargs.values()) if is_device(value)]
        goes_there = str(targets[0]) != "cpu" if targets else was_there and len(args) > 1
        args = [CPU if is_device(value) else value for value in args]
        result = function(*args, **{k: CPU if is_device(v) else v for k, v in kwargs.items()})
        # torch's own optimisers ask C++ where a tensor is, and are told the truth.
        if "_clip_grads_with_norm_" in self._stack():
            return result
        if was_there and not goes_there:
            self._wait()
        result = result if goes_there == was_there else result.clone()
        return onto_gpu(result) if goes_there else result

    def _wait(self):
        self.waits.append(self._stack())

    def _stack(self):
        names, frame = [], sys._getframe()
        while frame := frame.f_back:
            names.append(frame.f_code.co_qualname)
        return names


class HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


@contextmanager
def mock_gpu():
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.Generator", HostGenerator),
        MockGPU() as gpu,
    ):
        yield gpu
