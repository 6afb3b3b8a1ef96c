"""The one state dict in another tool's checkpoint that holds the policy's network."""

import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from marlkit.data.torch_file import check_size, is_torch_file, load_plain_data
from marlkit.data.unpickling import PickledTensor

WRAPPER_PREFIXES = re.compile(r"(?<![^.])(module\.|_orig_mod\.)")
"""What `DataParallel`, `DistributedDataParallel` and `torch.compile` add to parameter names."""
TRAINING_KEYS = re.compile(
    r"critic|mixer|target|optim|(\b|_)opt(\b|_)|scheduler|rng", re.IGNORECASE
)
"""Entries of a checkpoint that do not affect the policy's actions."""
STATISTIC_KEYS = re.compile(r"step|epoch|episode|loss|return|win|random", re.IGNORECASE)
MAX_ENTRY_COUNT, MAX_DEPTH = 1_000_000, 20


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    """Finite and float32, by parameter name."""
    has_critic: bool


def is_plain_safetensors(file: Path) -> bool:
    """Whether `file` is a valid safetensors file without marlkit's header."""
    try:
        stream: Any
        with safetensors.safe_open(file, "pt") as stream:
            # A marlkit file with one damaged byte still has one of the two.
            return not {"marlkit", "crc32"} & (stream.metadata() or {}).keys()
    except (safetensors.SafetensorError, OSError, MemoryError):
        return False


def is_plain_pickle(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(9)
    # A safetensors file has "{" after the length of its header, which may start with any byte.
    return start.startswith(pickle.PROTO) and not start.endswith(b"{")


def read_checkpoint(file: Path) -> Checkpoint:
    """Read a state dict, alone or nested in a checkpoint, from `torch.save` or safetensors.

    Raises:
        ValueError: With the cause, if the file does not hold exactly one such state dict.
    """
    if is_torch_file(file):
        saved = load_plain_data(file)
    else:
        check_size(file.stat().st_size)
        saved = {k: PickledTensor(v) for k, v in safetensors.torch.load_file(file).items()}
    groups = _group_arrays(saved)
    networks = [path for path, arrays in groups.items() if any("weight" in key for key in arrays)]
    if not networks:
        raise ValueError("it holds something other than a network's weights")
    paths = [path for path in networks if not TRAINING_KEYS.search(path)] or networks
    # Other arrays, such as an observation normalizer's, may be part of the policy.
    paths += [
        name
        for path, arrays in groups.items()
        for name in (f"{path}[{key!r}]" for key in arrays if path not in networks)
        if not (TRAINING_KEYS.search(name) or STATISTIC_KEYS.search(name))
    ]
    if len(paths) > 1:
        raise ValueError(
            "it holds several sets of weights that may affect the actions: "
            f"{', '.join(filter(None, paths))[:200]}. Save only the agent's state dict"
        )
    has_critic = any("critic" in path.lower() for path in groups)
    return Checkpoint(_convert_weights(groups[paths[0]]), has_critic)


def _group_arrays(saved: object) -> dict[str, dict[str, object]]:
    """The arrays of each dict, by the subscripts that lead to it, such as `['model']`."""
    groups: dict[str, dict[str, object]] = {}
    for entry_count, (path, key, value) in enumerate(_walk_entries(saved, "", depth=0)):
        if entry_count > MAX_ENTRY_COUNT:
            raise ValueError(f"it has more than {MAX_ENTRY_COUNT:,} entries")
        if hasattr(value, "__array__"):
            groups.setdefault(path, {})[key] = value
    return groups


def _walk_entries(container: object, path: str, depth: int) -> Iterator[tuple[str, str, object]]:
    if not isinstance(container, Mapping | list | tuple):
        return
    if depth > MAX_DEPTH:
        raise ValueError(f"its containers are nested more than {MAX_DEPTH} deep")
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    for index, (key, value) in enumerate(items):
        subscript = key[:200] if isinstance(key, str) else index
        yield path, str(subscript), value
        yield from _walk_entries(value, f"{path}[{subscript!r}]", depth + 1)


def _convert_weights(arrays: Mapping[str, object]) -> dict[str, Tensor]:
    tensors = {}
    for key, array in arrays.items():
        if not isinstance(array, PickledTensor):
            raise ValueError(f"{key} is a numpy array, and must be a tensor")
        if (name := WRAPPER_PREFIXES.sub("", key)) in tensors:
            raise ValueError(f"it holds {name} twice, with different prefixes")
        tensors[name] = array.tensor
    # A view can be far larger than what the file stores of it.
    check_size(4 * sum(tensor.numel() for tensor in tensors.values()))
    for name, tensor in tensors.items():
        if name.endswith("weight") and not tensor.is_floating_point():
            raise ValueError(f"{name} is {tensor.dtype}. Save the weights before quantization")
        if not tensor.float().isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity in float32")
    return {name: tensor.float() for name, tensor in tensors.items()}
