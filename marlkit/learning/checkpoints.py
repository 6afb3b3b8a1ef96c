"""All that a run needs to go on exactly, as it was between two rounds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from marlkit.core.episodes import Shard
from marlkit.core.errors import MarlkitError
from marlkit.core.files import damaged, read_tensors, write_tensors, writing
from marlkit.core.options import Finite, Natural, NonNegative, Positive
from marlkit.core.policy_file import detached
from marlkit.core.spec import TeamSpec
from marlkit.data.shard_file import read_shard, write_shard
from marlkit.learning.optimiser import Optimiser
from marlkit.learning.sources import Position, Source

CHECKPOINT_FOLDER, STATE_FILE = "checkpoint", "state.safetensors"


@dataclass(frozen=True)
class Tally:
    """What a run has to show so far."""

    rows: Natural = 0
    """Of metrics."""
    seconds: NonNegative = 0.0
    best_score: Finite | None = None


@dataclass(frozen=True)
class _Header:
    tally: Tally
    position: Position
    updates: Natural
    generator: str
    """As JSON in a string, since its integers have 128 bits."""
    factors: tuple[Positive | None, ...]
    reward_scales: dict[str, Positive]
    replay: tuple[tuple[Natural, ...], ...]
    """The numbers of the shards in each task's buffer."""
    extra: dict[str, Any]
    """What the algorithm's `state_dict` holds besides tensors."""


@dataclass(frozen=True)
class Checkpoint:
    """A copy in memory. The buffers' shards never change, so those are shared."""

    header: _Header
    tensors: Mapping[str, Tensor]
    shards: Mapping[str, tuple[TeamSpec, Shard]]

    @classmethod
    def of(cls, optimiser: Optimiser, source: Source[Any], tally: Tally) -> "Checkpoint":
        state = source.algorithm.state_dict(prefix="algorithm.")
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        header = _Header(
            tally,
            source.position,
            optimiser.updates,
            json.dumps(source.rng.bit_generator.state),
            tuple(source.scales.factors),
            source.algorithm.policy.reward_scales,
            tuple(tuple(buffer.shards) for buffer in source.buffers),
            _as_json({name: value for name, value in state.items() if name not in tensors}),
        )
        tensors |= {f"adam.{name}": value for name, value in optimiser.moments().items()}
        shards = {
            _shard_file(task, number): (buffer.spec, shard)
            for task, buffer in enumerate(source.buffers)
            for number, shard in buffer.shards.items()
        }
        return cls(header, detached(tensors) | {"generator": torch.get_rng_state()}, shards)

    @property
    def policy_weights(self) -> dict[str, Tensor]:
        return _under("algorithm.policy.", self.tensors)

    def write(self, folder: Path, on_disk: set[str]) -> None:
        """The state lands after the shards that it lists, and before the others are deleted."""
        for name in self.shards.keys() - on_disk:
            write_shard(folder / name, *self.shards[name])
            on_disk.add(name)
        write_tensors(folder / STATE_FILE, "checkpoint", self.header, self.tensors)
        for file in folder.glob("replay-*.safetensors"):
            if file.name not in self.shards:
                with writing(file):
                    file.unlink()


def restore(folder: Path, optimiser: Optimiser, source: Source[Any]) -> tuple[Tally, set[str]]:
    """Put a new run in the state that `folder` holds. Gives its tally, and the shards on disk."""
    header, tensors = read_tensors(folder / STATE_FILE, "checkpoint", _Header)
    try:
        source.algorithm.load_state_dict(_under("algorithm.", tensors | header.extra))
        optimiser.restore(_under("adam.", tensors), header.updates)
        torch.set_rng_state(tensors["generator"].clone())
        source.rng.bit_generator.state = json.loads(header.generator)
        replay = list(zip(source.buffers, header.replay, strict=True))
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(folder / STATE_FILE, "checkpoint of this run", error) from None
    source.position, source.scales.factors = header.position, list(header.factors)
    source.algorithm.policy.reward_scales = header.reward_scales
    on_disk: set[str] = set()
    for task, (buffer, numbers) in enumerate(replay):
        names = {number: _shard_file(task, number) for number in numbers}
        buffer.shards = {number: _in_memory(folder / name) for number, name in names.items()}
        on_disk.update(names.values())
    return header.tally, on_disk


def _as_json(extra: dict[str, Any]) -> dict[str, Any]:
    copy: dict[str, Any] = json.loads(json.dumps(extra, default=lambda value: None))
    if repr(copy) != repr(extra):
        raise MarlkitError(
            f"A checkpoint holds tensors and JSON, and {', '.join(extra)} is neither."
        )
    return copy


def _in_memory(file: Path) -> Shard:
    """A copy, since Windows cannot delete a file that is mapped."""
    return Shard(**{name: array.copy() for name, array in read_shard(file)[1].arrays.items()})


def _shard_file(task: int, number: int) -> str:
    return f"replay-{task}-{number}.safetensors"


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
