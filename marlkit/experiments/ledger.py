"""What a sweep's folder remembers of each job: its settings, and how it ended."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from marlkit.core.errors import MarlkitError
from marlkit.core.files import LOCK_FILE, read_json, write_json, writing
from marlkit.envs.opening import Copies
from marlkit.experiments import job_inputs
from marlkit.experiments.job import NOT_SETTINGS, Job, map_leaves
from marlkit.experiments.job_process import Outcome

RECORDS = ".jobs"
"""Apart from the jobs' own folders, since a run starts only in an empty one."""
ENV_ARGUMENTS = ("env", "envs", "room")
"""Text in these arguments is the name of an environment."""


@dataclass(frozen=True)
class Record:
    function: str
    arguments: dict[str, Any]
    outcome: Outcome | None = None
    checksums: dict[str, str] = field(default_factory=dict)
    """Of each argument, with its inputs by content. Release 0.5.0 stored none."""
    outputs: dict[str, str | None] = field(default_factory=dict)
    """By job name, the checksums of the outputs that the job read, and finally of its own."""

    def difference(self, other: "Record") -> str | None:
        if self.function != other.function:
            return f"by {self.function}, and not {other.function}"
        for name in self.arguments | other.arguments:
            old, new = (
                f"{name}={each[name]!r}" if name in each else f"no {name}"
                for each in (self.arguments, other.arguments)
            )
            has_checksums = name in self.checksums and name in other.checksums
            if has_checksums and self.checksums[name] == other.checksums[name]:
                continue
            if self.arguments.get(name, ...) != other.arguments.get(name, ...):
                return f"with {old}, and not {new}"
            if has_checksums:
                return f"with {old}, whose environment file or scenario has changed since"
        return None


class Ledger:
    def __init__(self, out: Path, jobs: Sequence[Job]) -> None:
        """`jobs` come after those that they need. Two of one name and settings are one job."""
        self._out = out
        self._records: dict[str, Record] = {}
        self._needs = {job.name: [need.name for need in job.needs] for job in jobs}
        self._hash_bytes = cache(job_inputs.compute_bytes_checksum)
        self._hash_content = cache(job_inputs.compute_content_checksum)
        self._hash_env = cache(job_inputs.compute_env_checksum)
        # Only finished jobs are hashed, and their outputs do not change during a sweep.
        self._hash_output = cache(lambda name: job_inputs.compute_output_checksum(out / name))
        first_of: dict[str, Job] = {}
        for job in jobs:
            record = self._record_of(job)
            # Some file systems ignore case.
            first = first_of.setdefault(job.name.casefold(), job)
            if first.name != job.name or self._records.setdefault(job.name, record) != record:
                raise MarlkitError(f"Two different jobs are named {job.name!r}.")
        self.jobs = list(first_of.values())

    def file(self, name: str) -> Path:
        return self._out / RECORDS / f"{name}.json"

    def finished(self) -> dict[str, Any]:
        """The results that are there already. Work that had other settings is refused."""
        results = {}
        for job in self.jobs:
            name, wanted = job.name, self._records[job.name]
            folder, file = self._out / name, self.file(name)
            stored = read_json(file, "job", Record) if folder.is_dir() and file.exists() else None
            outcome = stored.outcome if stored else None
            if outcome and outcome.error is None:
                results[name] = outcome.result
            elif not _holds_work(folder):
                continue
            if stored is None:
                raise MarlkitError(f"{folder} already exists, and no sweep made it. Move it.")
            if difference := stored.difference(wanted):
                raise MarlkitError(
                    f"{folder} was made {difference}. Delete it, or choose another --out (out=)."
                )
            for need in job.needs:
                if need.name not in results:
                    raise MarlkitError(
                        f"{folder} was made from {need.name}, which is to be made again. Delete "
                        "it too, or choose another --out (out=)."
                    )
            for source, expected in stored.outputs.items():
                if expected and self._hash_output(source) not in (expected, None):
                    raise MarlkitError(
                        f"The policy or dataset in {self._out / source} has changed since the job "
                        f"{name} ran. Restore it, delete {folder}, or choose another --out (out=)."
                    )
        return results

    def forget(self, name: str) -> None:
        """Or else its old result would count again, as soon as anything made its folder."""
        if not _holds_work(self._out / name):
            self.file(name).unlink(missing_ok=True)

    def note(self, name: str, outcome: Outcome | None) -> None:
        """Without an outcome, that the job starts."""
        sources = self._needs[name] + [name] * (outcome is not None and outcome.error is None)
        outputs = {source: self._hash_output(source) for source in sources}
        record = replace(self._records[name], outcome=outcome, outputs=outputs)
        write_json(self.file(name), "job", record)
        with writing(self._out / name):
            (self._out / name).mkdir(parents=True, exist_ok=True)

    def _record_of(self, job: Job) -> Record:
        settings = {key: value for key, value in job.arguments.items() if key not in NOT_SETTINGS}
        try:
            text = msgspec.json.encode(map_leaves(self._setting, settings))
        except TypeError as error:
            raise MarlkitError(
                f"The job {job.name!r} takes only plain values, classes, paths and jobs: {error}."
            ) from None
        checksums = {}
        for name, value in settings.items():
            identify = partial(self._identify_input, is_env=name in ENV_ARGUMENTS)
            checksums[name] = _hash_value(map_leaves(identify, value))
        return Record(job.function.__qualname__, msgspec.json.decode(text), checksums=checksums)

    def _identify_input(self, leaf: Any, is_env: bool) -> Any:
        """Like `_setting`, but independent of an environment's path and of a dataset's shards."""
        if isinstance(leaf, Job):
            record = self._records[leaf.name]
            return [leaf.name, record.function, record.checksums]
        if isinstance(leaf, Copies):
            return self._setting(leaf) | {"env": self._identify_input(leaf.env, is_env=True)}
        if isinstance(leaf, Path):
            return self._hash_content(leaf) or self._setting(leaf)
        if is_env and isinstance(leaf, str):
            return self._hash_env(leaf) or leaf
        return self._setting(leaf)

    def _setting(self, leaf: Any) -> Any:
        if isinstance(leaf, Job):
            record = self._records[leaf.name]
            # The fields of release 0.5.0's records, which hold this checksum.
            fields = {"function": record.function, "arguments": record.arguments, "outcome": None}
            return f"{leaf.name} (settings {_hash_value(fields)})"
        if isinstance(leaf, Path):
            return f"(contents {self._hash_bytes(leaf)})"
        if isinstance(leaf, type):
            return leaf.__qualname__
        if is_dataclass(leaf):
            return map_leaves(self._setting, vars(leaf))
        if isinstance(leaf, np.generic | np.ndarray):
            return map_leaves(self._setting, leaf.tolist())
        # JSON would make them all null.
        return repr(leaf) if isinstance(leaf, float) and not math.isfinite(leaf) else leaf


def _holds_work(folder: Path) -> bool:
    return folder.is_dir() and any(entry.name != LOCK_FILE for entry in folder.iterdir())


def _hash_value(value: Any) -> str:
    # Decoding first makes every key a string, which sorting requires.
    builtin = msgspec.json.decode(msgspec.json.encode(value))
    return job_inputs.compute_text_checksum(msgspec.json.encode(builtin, order="sorted"))
