"""One shard as one file."""

from dataclasses import dataclass
from pathlib import Path

import torch

from marlkit.core.episodes import Shard
from marlkit.core.files import damaged, read_tensors, write_tensors
from marlkit.core.spec import TeamSpec
from marlkit.data.shards import check_shard, check_stored_spec


@dataclass(frozen=True)
class _Header:
    spec: TeamSpec


def write_shard(path: Path, spec: TeamSpec, shard: Shard) -> None:
    tensors = {field: torch.from_numpy(array) for field, array in shard.arrays.items()}
    write_tensors(path, "shard", _Header(spec), tensors)


def read_shard(path: Path) -> tuple[TeamSpec, Shard]:
    """The arrays are checked, and stay on disk."""
    header, tensors = read_tensors(path, "shard", _Header)
    try:
        check_stored_spec(header.spec)
        return header.spec, check_shard(header.spec, {k: v.numpy() for k, v in tensors.items()})
    except (TypeError, ValueError) as error:
        raise damaged(path, "shard", error) from None
