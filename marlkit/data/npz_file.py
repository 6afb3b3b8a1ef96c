"""The arrays of an .npz file, with their sizes known before any is unpacked."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from marlkit.data.fields import Field, FieldOpeners, reading


@contextmanager
def open_npz(file: Path) -> Iterator[FieldOpeners]:
    """Whatever goes wrong while the file is open becomes an error that names it."""
    with reading(file):
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise ValueError("it is damaged, cut short, or not an .npz file") from None
        with archive:
            openers = {}
            for member in archive.namelist():
                if (name := member.removesuffix(".npy")) in openers:
                    raise ValueError(f"it has two fields named {name}")
                openers[name] = partial(_field, archive, name, member)
            yield openers


def _field(archive: zipfile.ZipFile, name: str, member: str) -> Field:
    @cache
    def whole() -> NDArray[Any]:
        with archive.open(member) as stream:
            return npy.read_array(stream, allow_pickle=False)

    try:
        with archive.open(member) as stream:
            # numpy writes later versions only for structured types.
            if npy.read_magic(stream) != (1, 0):
                raise ValueError
            shape, _, dtype = npy.read_array_header_1_0(stream)
    except Exception:
        # Each codec has exceptions of its own.
        raise ValueError(f"{name} is damaged, or is not a plain array") from None
    return Field(name, shape, dtype, lambda part: whole()[part])
