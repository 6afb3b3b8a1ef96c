"""Where networks run. Environments, datasets and files are always on the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn
from torch.backends import cuda, cudnn

from marlkit.core.errors import MarlkitError
from marlkit.core.options import checked

Device = Literal["auto", "cpu", "cuda"]
CPU, GPU = torch.device("cpu"), torch.device("cuda")
_CUDNN_OPERATORS: tuple[Any, Any] = cudnn.conv, cudnn.rnn  # type: ignore[attr-defined]


def find_device(name: Device) -> torch.device:
    if checked("device", str(name), Device) == "cpu":
        return CPU
    if torch.cuda.is_available():
        return GPU
    if name == "auto":
        return CPU
    raise MarlkitError(
        f"device='cuda' needs a GPU, and torch {torch.__version__} finds none. Use 'auto' or 'cpu'."
    )


def device_of(module: nn.Module) -> torch.device:
    return next((each.device for each in chain(module.parameters(), module.buffers())), CPU)


@contextmanager
def full_precision(module: nn.Module) -> Iterator[None]:
    """A GPU may round to TF32's 10 bits at some batch sizes, so `act` and a bank would differ."""
    with ExitStack() as stack:
        if device_of(module) != CPU:
            before = [operator.fp32_precision for operator in _CUDNN_OPERATORS]
            stack.callback(_set_cudnn_precision, *before)
            _set_cudnn_precision("ieee", "ieee")
            stack.enter_context(switched(cuda.matmul, "fp32_precision", "ieee"))
        yield


def _set_cudnn_precision(conv: str, rnn: str) -> None:
    # `cudnn.flags` reads `allow_tf32`, which raises unless it agrees with both precisions.
    cudnn.allow_tf32 = conv == "tf32"
    _CUDNN_OPERATORS[0].fp32_precision, _CUDNN_OPERATORS[1].fp32_precision = conv, rnn


@contextmanager
def switched(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def placed[ModuleT: nn.Module](module: ModuleT, device: Device) -> ModuleT:
    """`module` itself if it is on `device`, or else a copy that is."""
    place = find_device(device)
    return module if place.type == device_of(module).type else deepcopy(module).to(place)
