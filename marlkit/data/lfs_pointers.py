"""The error for a clone that has Git LFS pointers instead of its large files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from marlkit.core.errors import MarlkitError

POINTER_START = b"version https://git-lfs.github.com/spec/"
MAX_SEARCHED_FILES = 1000


@contextmanager
def report_lfs_pointers(path: Path) -> Iterator[None]:
    """If reading `path` fails, and it is or contains a Git LFS pointer, name that as the cause."""
    try:
        yield
    except MarlkitError as error:
        files = (Path(root, name) for root, _, names in os.walk(path) for name in names)
        pointer = next(filter(_is_pointer, islice(chain([path], files), MAX_SEARCHED_FILES)), None)
        if pointer is None:
            raise
        message = f"{pointer} is a Git LFS pointer. Run `git lfs pull` to download its content."
        # In a directory, the pointer may be unrelated to the error.
        raise MarlkitError(message if pointer == path else f"{message} {error}") from None


def _is_pointer(file: Path) -> bool:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(len(POINTER_START)) == POINTER_START
    return False
