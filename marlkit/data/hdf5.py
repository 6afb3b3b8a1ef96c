"""Arrays in HDF5 files, read without following anything that leads out of the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

from marlkit.core.errors import MarlkitError
from marlkit.data.fields import Field, check_piece, listing, reading

SUFFIXES = (".h5", ".hdf5")


def hdf5_files(path: Path) -> list[Path]:
    """The file at `path`, or those in its folder."""
    files = listing(path) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() in SUFFIXES and file.is_file()]


@contextmanager
def open_hdf5(file: Path) -> Iterator[Any]:
    """Whatever goes wrong while the file is open becomes an error that names it."""
    try:
        import h5py
    except ModuleNotFoundError:
        raise MarlkitError(f"Reading {file} needs h5py: pip install h5py") from None
    # From a stream, so that HDF5's locks cannot clash with the user's own open handle.
    with reading(file), file.open("rb") as stream, h5py.File(stream, "r") as group:
        yield group


def hdf5_field(group: Any, name: str) -> Field:
    import h5py

    link = group.get(name, getlink=True)
    array = group[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(array, h5py.Dataset) or array.is_virtual or array.external:
        raise ValueError(f"{name} must be an array that the file itself holds, and not a link")
    field = Field.of(name, array)
    # A chunk may be declared far larger than its array.
    if (chunk_bytes := prod(array.chunks or ()) * array.dtype.itemsize) > field.bytes:
        check_piece(f"a chunk of {name}", chunk_bytes)
    return field
