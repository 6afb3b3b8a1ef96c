"""Checksums that tie a result to the policy and the environment that produced it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from marlkit.core.results import Result


@dataclass(frozen=True, kw_only=True)
class IdentifiedResult(Result):
    """A result that records what it was computed from."""

    policy_checksum: str | None = field(default=None, repr=False)
    """From `compute_policy_checksum`."""
    env_checksum: str | None = field(default=None, repr=False)
    """Of the environment's definition; None if that cannot be read."""


def compute_policy_checksum(policy: object) -> str | None:
    """Hash a policy's parameters and buffers.

    Args:
        policy: A marlkit policy, a torch module or a function, on any device.

    Returns:
        A SHA-256 digest that saving, loading and `fitted_to` leave unchanged. None for a policy
        without tensors, such as a function, which its content cannot identify.
    """
    return compute_weights_checksum(policy.state_dict() if isinstance(policy, nn.Module) else {})


def compute_weights_checksum(weights: Mapping[str, Tensor]) -> str | None:
    """`compute_policy_checksum`, from a state dict or the tensors of a policy file."""
    state = sorted(weights.items())
    tensors = [value for _, value in state if isinstance(value, Tensor) and value.numel()]
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest() if tensors else None
