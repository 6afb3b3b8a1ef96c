"""marlkit's files: written atomically, versioned, and checked when read."""

import json
import os
import secrets
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from marlkit.core.errors import MarlkitError, unknown_name

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 16 << 20
LOCK_FILE, PARTIAL_FILES = ".lock", ".*.partial"
"""What a killed program may leave. A folder with nothing else counts as empty."""


@dataclass(frozen=True)
class _Stamp:
    format: str
    version: int


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MarlkitError(f"Cannot write {path}: {error.strerror}.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash at any moment, `path` holds all of the old content or all of the new."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def check_output_folder(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that is in use or cannot be written, before the work that is to fill it."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise MarlkitError(f"Cannot write {folder}: {nearest} is not a writable folder.")
    for entry in folder.iterdir() if nearest == folder and not overwrite else ():
        if not (entry.name == LOCK_FILE or entry.match(PARTIAL_FILES)):
            raise in_use(folder)


def in_use(folder: Path) -> MarlkitError:
    return MarlkitError(
        f"{folder} already exists. Choose another folder, or pass --overwrite (overwrite=True)."
    )


def damaged(path: Path, kind: str, cause: object) -> MarlkitError:
    return MarlkitError(f"{path} is damaged, or is not a marlkit {kind}: {cause}.")


def stamp(kind: str) -> dict[str, Any]:
    return vars(_Stamp(f"marlkit {kind}", FORMAT_VERSION))


def encode_header(kind: str, header: object) -> bytes:
    fields = stamp(kind) | msgspec.to_builtins(header)
    return msgspec.json.format(msgspec.json.encode(fields))


def write_json(path: Path, kind: str, header: object) -> None:
    write_atomically(path, encode_header(kind, header))


def decode_header[HeaderT](path: Path, kind: str, text: str, header: type[HeaderT]) -> HeaderT:
    try:
        found = msgspec.json.decode(text, type=_Stamp)
        if found.format != f"marlkit {kind}":
            raise MarlkitError(f"{path} is a {found.format!r} file, and not a marlkit {kind}.")
        if found.version != FORMAT_VERSION:
            raise MarlkitError(
                f"{path} has format version {found.version}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade marlkit."
            )
        return msgspec.json.decode(text, type=header)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, kind, error) from None


def read_json[HeaderT](
    path: Path, kind: str, header: type[HeaderT], limit: int = MAX_HEADER_BYTES
) -> HeaderT:
    return decode_header(path, kind, _read_text(path, kind, limit), header)


def read_editable_json[HeaderT](path: Path, kind: str, header: type[HeaderT]) -> HeaderT:
    """Like `read_json`, but raise on a duplicate or unknown key at any depth."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise MarlkitError(f"{path} has the key {key!r} {count} times. Keep one of them.")
        return dict(pairs)

    def check_keys(provided: Any, decoded: Any, location: str) -> None:
        if isinstance(provided, list):
            for index, item in enumerate(provided):
                check_keys(item, decoded[index], f"{location}[{index}]")
        for key, value in provided.items() if isinstance(provided, dict) else ():
            if key not in decoded:
                error = unknown_name("key", key, decoded)
                raise MarlkitError(f"{path}{location and ', at '}{location[1:]}: {error}")
            check_keys(value, decoded[key], f"{location}.{key}")

    text = _read_text(path, kind, MAX_HEADER_BYTES)
    result = decode_header(path, kind, text, header)
    try:
        provided = json.loads(text, object_pairs_hook=build_object, parse_int=str)
        check_keys(provided, stamp(kind) | asdict(cast(Any, result)), "")
    except RecursionError as error:
        raise damaged(path, kind, error) from None
    return result


def _read_text(path: Path, kind: str, limit: int) -> str:
    try:
        if path.stat().st_size > limit:
            raise damaged(path, kind, f"it is larger than {limit >> 20} MiB")
        content = path.read_bytes()
        # Editors on Windows add a byte order mark, and PowerShell writes UTF-16.
        return content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        raise damaged(path, kind, error) from None


def write_tensors(path: Path, kind: str, header: object, tensors: Mapping[str, Tensor]) -> None:
    text = encode_header(kind, header).decode()
    metadata = {"marlkit": text, "crc32": checksum(text, tensors)}
    write_atomically(path, safetensors.torch.save(dict(tensors), metadata))


def read_tensors[HeaderT](
    path: Path, kind: str, header: type[HeaderT]
) -> tuple[HeaderT, dict[str, Tensor]]:
    """The header, and the tensors mapped into memory."""
    if not path.is_file():
        raise MarlkitError(f"There is no {kind} at {path}.")
    try:
        with path.open("rb") as start:
            if int.from_bytes(start.read(8), "little") > MAX_HEADER_BYTES:
                raise damaged(path, kind, f"its header claims over {MAX_HEADER_BYTES >> 20} MiB")
        file: Any
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, MemoryError) as error:
        raise damaged(path, kind, error) from None
    if "marlkit" not in metadata:
        raise damaged(path, kind, "it has no marlkit header")
    decoded = decode_header(path, kind, metadata["marlkit"], header)
    if metadata.get("crc32") != checksum(metadata["marlkit"], tensors):
        raise damaged(path, kind, "its checksum does not match")
    return decoded, tensors


def checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].cpu().reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
