"""The named arrays of an .npz or HDF5 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from marlkit.data.fields import FieldOpeners
from marlkit.data.hdf5 import hdf5_field, open_hdf5
from marlkit.data.npz_file import open_npz


def is_npz(file: Path) -> bool:
    return file.suffix.lower() == ".npz"


@contextmanager
def open_array_file(file: Path) -> Iterator[FieldOpeners]:
    """Any error while the file is open becomes a MarlkitError that names it."""
    if is_npz(file):
        with open_npz(file) as openers:
            yield openers
    else:
        with open_hdf5(file) as group:
            yield {name: partial(hdf5_field, group, name) for name in group}
