"""A run's settings: all that is needed to start it again."""

import json
import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from marlkit.core.errors import MarlkitError
from marlkit.core.files import checksum, read_editable_json
from marlkit.core.options import Count, Seed
from marlkit.data.dataset import DataSource
from marlkit.learning.checksums import matches_checksum
from marlkit.learning.network_options import find_unused_network_options

SETTINGS_FILE = "settings.json"
PACKAGES = ("marlkit", "torch", "numpy", "numba", "pettingzoo", "gymnasium")
MAX_TASKS = 1024
FEW = msgspec.Meta(max_length=MAX_TASKS)

JobKind = Literal["train", "pretrain", "finetune", "harden"]
UNUSED_ENTRIES = {
    "train": ("data", "policy", "learned_from"),
    "pretrain": ("envs", "policy"),
    "finetune": ("data", "room"),
    "harden": ("data", "room"),
}


def installed_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}}


@dataclass(frozen=True)
class EnvSource:
    name: str | None
    """None if no name rebuilds it."""
    copies: Count | None = None
    checksum: str | None = None
    """Of its definition. None if that could not be read, and in files up to release 0.5.0."""

    def describe_change(self, actual: "EnvSource") -> str | None:
        """Compare definitions by checksum, or by name if either checksum is unknown."""
        if self.checksum and self.checksum == actual.checksum:
            return None
        if self.name != actual.name:
            return f"has env={self.name!r}, and not {actual.name!r}"
        if self.checksum and actual.checksum:
            return (
                f"used another definition of the environment {self.name or 'object'}, whose "
                "source file or scenario has changed. Restore that, or fine-tune the run's policy"
            )
        return None


@dataclass(frozen=True, kw_only=True)
class Settings:
    job: JobKind
    algorithm: str
    envs: Annotated[tuple[EnvSource, ...], FEW] = ()
    data: Annotated[tuple[DataSource | None, ...], FEW] = ()
    """None for a dataset that is not one on disk."""
    policy: str | None = None
    """The file that fine-tuning started from, or that of a hardening's teacher."""
    room: Annotated[tuple[str | None, ...], FEW] = ()
    seed: Seed = 0
    options: dict[str, Any] = field(default_factory=dict)
    sizes: str = ""
    """A checksum of the model's and the tasks' sizes and blocks."""
    learned_from: str = ""
    """A checksum of the datasets, or of that policy's weights."""
    seal: str = ""
    """A checksum of the entries that decide the result, which shows whether they were edited."""
    versions: dict[str, str] = field(default_factory=installed_versions)

    def sealed(self) -> "Settings":
        deciding_checksum = checksum(json.dumps(self._deciding(), sort_keys=True), {})
        return replace(self, seal=f"{deciding_checksum}-{self._compute_env_names_checksum()}")

    @property
    def is_edited(self) -> bool:
        return not matches_checksum(self.seal, self.sealed().seal)

    @property
    def has_edited_env_names(self) -> bool:
        """If so, the checksums in `envs` are those of other environments."""
        return self.seal.partition("-")[2] not in ("", self._compute_env_names_checksum())

    def differences(self, other: "Settings") -> Iterator[str]:
        """Those that would change a result. Files may have moved, so their paths do not count."""
        if self.is_edited:
            yield f"has had its {SETTINGS_FILE} edited. Undo that, and edit a copy for a new run"
        ignored = set(find_unused_network_options(self.options))
        if len(self.envs) == len(other.envs):
            ignored.add("env")
            yield from filter(None, map(EnvSource.describe_change, self.envs, other.envs))
        if self.sizes == other.sizes:
            # Its only effect is on the model's blocks, which `sizes` covers.
            ignored.add("padding")
        actual = other._deciding()
        # Only these names, since a later release may have more options.
        for name, value in self._deciding().items():
            if name not in ignored and value != actual.get(name):
                yield f"has {name}={value!r}, and not {actual.get(name)!r}"
        if not matches_checksum(self.learned_from, other.learned_from):
            content = "data" if self.job == "pretrain" else "weights"
            yield f"began with other {content}: the checksum learned_from does not match"
        if self.sizes != other.sizes:
            yield "has tasks of other sizes, or with other blocks"

    def _compute_env_names_checksum(self) -> str:
        return checksum(json.dumps([env.name for env in self.envs]), {})

    def _deciding(self) -> dict[str, Any]:
        plain = msgspec.json.decode(msgspec.json.encode(asdict(self)))
        own = {name: plain[name] for name in ("job", "algorithm", "seed")}
        envs = {"env": [env.name for env in self.envs], "copies": [env.copies for env in self.envs]}
        return own | envs | dict(plain["options"])


def read_settings(file: Path) -> Settings:
    """Read a file that may have been edited, and raise on any entry that would be ignored."""
    settings = read_editable_json(file, "settings", Settings)
    for name in UNUSED_ENTRIES[settings.job]:
        if getattr(settings, name):
            raise MarlkitError(
                f"{file} has the entry {name!r}, which does not apply to job={settings.job!r}. "
                "Delete the entry."
            )
    return settings
