"""The limits of the networks' compiled loops. Past them, plain torch does the work."""

import torch
from torch import Tensor

from marlkit.core.errors import MarlkitError


def suits_compiled_loops(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def check_first_order() -> None:
    """In a backward pass that is written out. torch's own guard misses `autograd.grad`."""
    if torch.is_grad_enabled():
        raise MarlkitError(
            "On the CPU, the built-in GRU and transformer have second derivatives "
            "(create_graph=True) only in float64. Convert the policy and its inputs."
        )
