"""Checksums of what a sweep's job reads: files, environments and other jobs' outputs."""

import hashlib
from contextlib import suppress
from pathlib import Path

from marlkit.core.errors import MarlkitError
from marlkit.core.files import checksum, read_tensors
from marlkit.core.policy_file import POLICY_FILE, PolicyHeader
from marlkit.core.staging import STAGING_PREFIX
from marlkit.data.dataset import open_folder
from marlkit.data.folder import DATASET_LAYOUT, MANIFEST
from marlkit.learning.checksums import data_checksum, read_env_label, sizes_checksum


def compute_text_checksum(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def compute_bytes_checksum(path: Path) -> str:
    """Of the bytes of a file, or of a directory's files. Release 0.5.0 stored only this."""
    return compute_text_checksum(b"".join(map(_hash_file, _list_files(path))))


def compute_content_checksum(path: Path) -> str | None:
    """Of a dataset directory, however it is sharded, and its other files. None for other paths."""
    if not (dataset_checksum := _compute_dataset_checksum(path)):
        return None
    dataset_files = set(map(path.joinpath, DATASET_LAYOUT.list_files(path)))
    digests = [_hash_file(file) for file in _list_files(path) if file not in dataset_files]
    return compute_text_checksum(b"".join([dataset_checksum.encode(), *digests]))


def compute_output_checksum(directory: Path) -> str | None:
    """Of the policy and the dataset in a job's directory. None if it has neither."""
    checksums = [_compute_dataset_checksum(directory)]
    with suppress(MarlkitError):
        _, weights = read_tensors(directory / POLICY_FILE, "policy", PolicyHeader)
        checksums.append(checksum("", weights))
    return compute_text_checksum(repr(checksums).encode()) if any(checksums) else None


def compute_env_checksum(name: str) -> str | None:
    """None if the definition is unreadable, or if `name` does not open as an environment."""
    # A user's job may give `env` another meaning. Otherwise the job itself reports the failure.
    with suppress(Exception):
        return read_env_label(name).checksum
    return None


def _compute_dataset_checksum(directory: Path) -> str | None:
    # Another tool's file may have the manifest's name.
    with suppress(MarlkitError):
        if (directory / MANIFEST).is_file():
            data = open_folder(directory)
            return data_checksum([data]) + sizes_checksum([data.spec])
    return None


def _list_files(path: Path) -> list[Path]:
    if not path.exists():
        raise MarlkitError(f"There is nothing at {path}.")
    return [
        file
        for file in (path, *sorted(path.rglob("[!.]*")))
        if file.is_file() and STAGING_PREFIX not in str(file.relative_to(path))
    ]


def _hash_file(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
