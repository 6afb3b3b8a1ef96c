"""A policy as one safetensors file."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from marlkit.core.algorithm import Algorithm
from marlkit.core.errors import MarlkitError
from marlkit.core.files import damaged, write_tensors
from marlkit.core.options import Positive, configure, option_names, refuse_unknown_options, stated
from marlkit.core.registry import ALGORITHMS, registered_name
from marlkit.core.spec import TeamSpec

if TYPE_CHECKING:
    from marlkit.core.policy import Policy

POLICY_FILE = "policy.safetensors"
"""The policy's name inside a run folder."""
MAX_PARAMETERS = 10**9


@dataclass(frozen=True)
class Origin:
    """Where a policy came from."""

    algorithm: type[Algorithm]
    env: str | None
    """The name of the environment that it last learned in, if a name alone rebuilds that."""

    @property
    def algorithm_name(self) -> str:
        installed = registered_name(ALGORITHMS, self.algorithm)
        return installed or f"{self.algorithm.__module__}.{self.algorithm.__qualname__}"


@dataclass(frozen=True)
class PolicyHeader:
    algorithm: str
    env: str | None
    options: dict[str, Any]
    spec: TeamSpec
    task: TeamSpec
    reward_scales: dict[str, Positive] = field(default_factory=dict)


def weight_shapes(kind: type["Policy"], spec: TeamSpec, config: Any) -> dict[str, torch.Size]:
    """The shapes of a policy's weights, found without allocating them."""
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in kind(spec, config).state_dict().items()}
    count = sum(shape.numel() for shape in shapes.values())
    if count > MAX_PARAMETERS:
        raise MarlkitError(f"The policy has {count:,} weights; the limit is {MAX_PARAMETERS:,}.")
    return shapes


def save_policy(
    policy: "Policy", path: str | PathLike[str], algorithm: str, env: str | None
) -> None:
    options = asdict(policy.config)
    header = PolicyHeader(algorithm, env, options, policy.spec, policy.task, policy.reward_scales)
    write_tensors(Path(path), "policy", header, detached(policy.state_dict()))


def detached(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the CPU, because safetensors refuses tied or strided weights."""
    layout = torch.contiguous_format
    return {name: w.to("cpu", copy=True, memory_format=layout) for name, w in weights.items()}


def restore_policy(
    file: Path, kind: type["Policy"], header: PolicyHeader, weights: Mapping[str, Tensor]
) -> "Policy":
    """The policy of class `kind` that `file` holds."""
    try:
        refuse_unknown_options(header.options, option_names(kind.Config))
        config = configure(kind.Config, stated(kind.Config, "in_older_files") | header.options)
        shapes = weight_shapes(kind, header.spec, config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise damaged(file, "policy", str(error).partition("\n")[0].rstrip(".")) from None
    if shapes != {name: weight.shape for name, weight in weights.items()}:
        raise damaged(file, "policy", "its weights do not match its options")
    with torch.random.fork_rng(devices=[]):
        policy = kind(header.spec, config)
    policy.load_state_dict(weights)
    policy.switch_to(header.task)
    policy.reward_scales, policy.file = header.reward_scales, file.absolute()
    return policy.eval()
