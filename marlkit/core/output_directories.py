"""Output directories that one process owns, and that are removed again if nothing is written."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from marlkit.core.files import LOCK_FILE, writing
from marlkit.core.staging import holding


def create_unique_directory(parent: Path, stem: str) -> Path:
    """Create `stem`, or else `stem-2` and so on, in `parent`. No two processes get the same."""
    path, numbers = parent / stem, itertools.count(2)
    with writing(path):
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                path.mkdir(parents=True)
                return path
            path = parent / f"{stem}-{next(numbers)}"


@contextmanager
def reserve_directory(parent: Path, stem: str) -> Iterator[Path]:
    """Like `create_unique_directory`, but remove what it created if the body writes nothing."""
    created = _list_missing(parent)
    path = create_unique_directory(parent, stem)
    try:
        yield path
    finally:
        _remove_empty([path, *created])


@contextmanager
def lock_directory(path: Path, holder: str) -> Iterator[None]:
    """Like `holding`, but remove the directories that it created if the body writes nothing."""
    created = _list_missing(path)
    with holding(path, holder):
        try:
            yield
        finally:
            _remove_empty(created)


def _list_missing(path: Path) -> list[Path]:
    """`path` and its parents, up to the first that exists."""
    return list(itertools.takewhile(lambda each: not each.exists(), [path, *path.parents]))


def _remove_empty(directories: Sequence[Path]) -> None:
    """Each is the parent of the one before it. Only the first may hold this process's lock."""
    with suppress(OSError):
        for index, directory in enumerate(directories):
            if not index and [entry.name for entry in directory.iterdir()] == [LOCK_FILE]:
                (directory / LOCK_FILE).unlink()
            directory.rmdir()
