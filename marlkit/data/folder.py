"""A dataset on disk: a manifest that lists memory-mapped shards."""

import itertools
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from marlkit.core.episodes import Shard
from marlkit.core.errors import MarlkitError
from marlkit.core.files import damaged, read_editable_json, write_json
from marlkit.core.spec import TeamSpec
from marlkit.core.staging import Layout
from marlkit.data.shard_file import read_shard, write_shard
from marlkit.data.shards import merge_shards

MANIFEST = "dataset.json"
DATASET_LAYOUT = Layout("dataset", ("shard-*.safetensors", MANIFEST))

# So that a name cannot lead out of the folder.
ShardName = Annotated[str, Meta(pattern=r"^shard-[0-9a-f-]+\.safetensors$", max_length=100)]


@dataclass(frozen=True)
class _Manifest:
    env: str | None
    shards: Annotated[tuple[ShardName, ...], Meta(min_length=1)]


def read_folder(folder: Path) -> tuple[TeamSpec, list[Shard], str | None]:
    """The spec, the checked shards and the environment's name."""
    while True:
        manifest = _read_manifest(folder)
        try:
            return *_read_shards(folder, manifest.shards), manifest.env
        except MarlkitError:
            # A recording that is still running may have merged its shards meanwhile.
            if set(manifest.shards) <= set(_read_manifest(folder).shards):
                raise


def _read_manifest(folder: Path) -> _Manifest:
    return read_editable_json(folder / MANIFEST, "dataset", _Manifest)


def _read_shards(folder: Path, names: Sequence[str]) -> tuple[TeamSpec, list[Shard]]:
    if len(set(names)) < len(names):
        raise damaged(folder / MANIFEST, "dataset", "it lists a shard twice")
    specs, shards = set(), []
    # The newest first, since those are the ones that a running recording replaces.
    for name in reversed(names):
        spec, shard = read_shard(folder / name)
        specs.add(spec)
        shards.append(shard)
    if len(specs) > 1:
        raise damaged(folder, "dataset", "its shards are of different environments")
    return specs.pop(), shards[::-1]


class FolderWriter:
    """Writes shards into a locked directory, whose dataset changes only at a `publish`."""

    def __init__(self, folder: Path, spec: TeamSpec, env: str | None) -> None:
        self._folder, self._spec, self._env = folder, spec, env
        self._suffix, self._numbers = f"-{secrets.token_hex(4)}.safetensors", itertools.count()

    def write(self, shards: Iterable[Shard]) -> tuple[str, ...]:
        """Merge `shards` into files, and give their names."""
        return tuple(map(self._write_one, merge_shards(shards)))

    def publish(self, names: tuple[str, ...]) -> None:
        """Make these files the dataset, in one atomic step."""
        write_json(self._folder / MANIFEST, "dataset", _Manifest(self._env, names))

    def tidy(self) -> None:
        """Delete this writer's shards that the manifest on disk does not list."""
        # An unreadable manifest may list any of them. Windows cannot delete a mapped file.
        with suppress(MarlkitError, OSError):
            has_manifest = (self._folder / MANIFEST).exists()
            listed = _read_manifest(self._folder).shards if has_manifest else ()
            for file in self._folder.glob(f"shard-*{self._suffix}"):
                if file.name not in listed:
                    file.unlink()

    def _write_one(self, shard: Shard) -> str:
        name = f"shard-{next(self._numbers):05}{self._suffix}"
        write_shard(self._folder / name, self._spec, shard)
        return name
