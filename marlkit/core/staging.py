"""Locked output directories, whose content is replaced only by a complete replacement.

A replacement is built in a staging directory. It is committed by a plan of renames and deletions,
which is written first, so that the next process to take the lock completes an interrupted commit.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import filelock

from marlkit.core.errors import MarlkitError
from marlkit.core.files import (
    LOCK_FILE,
    PARTIAL_FILES,
    check_output_folder,
    damaged,
    read_json,
    write_json,
    writing,
)

STAGING_PREFIX, COMMIT_FILE = ".staging-", ".commit.json"


@dataclass(frozen=True)
class Layout:
    """The files of one type of output. A commit leaves all other files unchanged."""

    name: str
    patterns: tuple[str, ...]
    """Globs, in commit order. The output is complete once a file matches the last."""
    marker: str | None = None
    """A file that is absent during a commit, so that no reader takes a mixture as complete."""
    writer: str = "command"
    """Its name in the error for a locked directory."""

    def list_files(self, directory: Path) -> list[str]:
        """The matching paths, relative to `directory`."""
        files = (file for pattern in self.patterns for file in sorted(directory.glob(pattern)))
        return [file.relative_to(directory).as_posix() for file in files]

    def list_staging_directories(self, directory: Path) -> list[Path]:
        """Those of uncommitted replacements, newest first."""
        return sorted(directory.glob(f"{STAGING_PREFIX}{self.name}-" + "[0-9]" * 4), reverse=True)


@dataclass(frozen=True)
class _CommitPlan:
    """Paths are relative to the output directory. Applying a plan is idempotent."""

    renames: dict[str, str]
    deletions: tuple[str, ...]
    marker_rename: tuple[str, str] | None
    staging_directories: tuple[str, ...]

    def list_paths(self) -> list[str]:
        renamed = [*self.renames, *self.renames.values(), *(self.marker_rename or ())]
        return [*renamed, *self.deletions, *self.staging_directories]


class Output:
    """A locked output directory."""

    def __init__(self, directory: Path, layout: Layout) -> None:
        self.directory, self._layout = directory, layout
        self.path = directory
        """Where to write: `directory`, or a staging directory if it holds a previous output."""
        self.archived: dict[str, str] = {}
        """New names of entries of `directory` that the commit must preserve."""
        if layout.list_files(directory):
            self.stage()

    @property
    def is_staged(self) -> bool:
        return self.path != self.directory

    def stage(self) -> None:
        """Make `path` an unused staging directory, which the first write creates."""
        existing = self._layout.list_staging_directories(self.directory)
        index = int(existing[0].name[-4:]) + 1 if existing else 1
        self.path = self.directory / f"{STAGING_PREFIX}{self._layout.name}-{index:04}"

    def commit(self) -> None:
        """Replace the previous output with the staged one, if that is complete."""
        layout, directory = self._layout, self.directory
        if not self.is_staged or not any(self.path.glob(layout.patterns[-1])):
            return
        # Files outside the layout go first, and hidden ones are locks and temporary files.
        owned = layout.list_files(self.path)
        written = [file for file in self.path.rglob("[!.]*") if file.is_file()]
        names = {file.relative_to(self.path).as_posix() for file in written}
        ordered = [name for name in (*sorted(names - {*owned}), *owned) if name != layout.marker]
        previous = [*layout.list_files(directory), *(f.name for f in directory.glob(PARTIAL_FILES))]
        plan = _CommitPlan(
            self.archived | {f"{self.path.name}/{name}": name for name in ordered},
            tuple(name for name in previous if name not in names),
            (f"{self.path.name}/{layout.marker}", layout.marker) if layout.marker else None,
            tuple(path.name for path in layout.list_staging_directories(directory)),
        )
        targets = (*ordered, *plan.deletions)
        with ExitStack() as stack:
            # A subdirectory may be the output directory of another process.
            for parent in {(directory / name).parent for name in targets} - {directory}:
                if (parent / LOCK_FILE).exists():
                    stack.enter_context(holding(parent, "command"))
            write_json(directory / COMMIT_FILE, "commit plan", plan)
            _complete_commit(directory)


@contextmanager
def open_output(directory: Path, layout: Layout, overwrite: bool) -> Iterator[Output]:
    """Lock `directory` for the body, and commit what the body staged if it does not raise.

    Args:
        directory: The output directory, which is created if necessary.
        layout: The files that the output consists of.
        overwrite: Whether `directory` may be non-empty.

    Yields:
        The output, whose `path` the body writes to.
    """
    check_output_folder(directory, overwrite)
    with holding(directory, layout.writer):
        # Another process may have written an output before the lock was acquired.
        check_output_folder(directory, overwrite)
        output = Output(directory, layout)
        try:
            yield output
            output.commit()
        except BaseException as error:
            if output.is_staged:
                _describe_failure(output, layout, error)
            raise


def _describe_failure(output: Output, layout: Layout, error: BaseException) -> None:
    if (output.directory / COMMIT_FILE).exists():
        error.add_note(
            f"The new output is complete, and the next command that writes to {output.directory} "
            "finishes moving it there."
        )
    elif layout.list_files(output.path):
        error.add_note(
            f"The previous output in {output.directory} is unchanged, and its uncommitted "
            f"replacement is in {output.path}."
        )
    else:
        with suppress(OSError):
            output.path.rmdir()


@contextmanager
def holding(path: Path, holder: str) -> Iterator[None]:
    """Lock the directory `path` for the body, and first complete any interrupted commit.

    The lock is not reentrant. The system releases it if the process is killed.
    """
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(path / LOCK_FILE).acquire(blocking=False)
        except filelock.Timeout:
            raise MarlkitError(f"Another {holder} is writing to {path}.") from None
    with lock:
        if (path / COMMIT_FILE).exists():
            _complete_commit(path)
        yield


def _complete_commit(directory: Path) -> None:
    plan = read_json(directory / COMMIT_FILE, "commit plan", _CommitPlan)
    # This flavour parses both separators, and drives.
    for path in map(PureWindowsPath, plan.list_paths()):
        if path.anchor or not path.parts or ".." in path.parts:
            raise damaged(directory / COMMIT_FILE, "commit plan", f"{path} is not a relative path")
    with writing(directory):
        if plan.marker_rename and (directory / plan.marker_rename[0]).exists():
            (directory / plan.marker_rename[1]).unlink(missing_ok=True)
        for source, target in plan.renames.items():
            _rename_if_present(directory / source, directory / target)
        for file in map(directory.joinpath, plan.deletions):
            # Windows cannot delete a memory-mapped shard, which no manifest lists any longer.
            with suppress(PermissionError):
                file.unlink(missing_ok=True)
            with suppress(OSError):
                file.parent.rmdir()
        if plan.marker_rename:
            _rename_if_present(*map(directory.joinpath, plan.marker_rename))
        for staging_directory in map(directory.joinpath, plan.staging_directories):
            if staging_directory.exists():
                shutil.rmtree(staging_directory)
        (directory / COMMIT_FILE).unlink()


def _rename_if_present(source: Path, target: Path) -> None:
    if source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
