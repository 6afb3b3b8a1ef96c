"""The runs, certificates, attacks and evaluations that lie under some folders."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from marlkit.core.errors import MarlkitError
from marlkit.learning.metrics import METRICS_FILE
from marlkit.learning.run_folder import RUN_FILE
from marlkit.reports.attribution import Filed, credit_results
from marlkit.reports.stored_findings import FINDINGS_FILES, read_results
from marlkit.reports.stored_runs import EnvIdentity, StoredRun, read_run

MAX_FOLDERS = 20_000
"""That hold a run, certificates or attacks."""


@dataclass(frozen=True)
class Contents:
    runs: list[StoredRun]
    findings: list[Filed]
    envs: dict[str, EnvIdentity]
    """By task name."""
    problems: list[str]

    @property
    def uncredited(self) -> list[Filed]:
        return [filed for filed in self.findings if filed.run is None]


def read_folders(roots: Sequence[Path]) -> Contents:
    """What cannot be read is left out, and named among the problems."""
    for root in roots:
        if not root.exists():
            raise MarlkitError(f"There is no folder at {root}.")
    problems: list[str] = []
    # A shell's * matches files too.
    tops = [Path(os.path.abspath(root)) for root in roots if root.is_dir()]  # noqa: PTH100
    found = dict(_walk(tops, problems))
    base = Path(os.path.commonpath(tops or [Path()]))
    base = base.parent if base in found else base
    runs, results = [], []
    for folder in sorted(found, key=in_natural_order):
        name = folder.relative_to(base).as_posix()
        try:
            if _is_run(found[folder]):
                runs.append(read_run(folder, name))
        except (MarlkitError, OSError) as error:
            problems.append(f"Left out: {error}")
        for file in sorted(found[folder].intersection(FINDINGS_FILES)):
            try:
                results += read_results(folder / file, name)
            except MarlkitError as error:
                problems.append(f"Left out: {error}")
    if not runs and not results:
        nothing = f"There are no runs, certificates or attacks in {', '.join(map(str, roots))}."
        raise MarlkitError(" ".join([nothing, *problems[:1]]))
    return Contents(*credit_results(runs, results), problems)


def in_natural_order(text: object) -> list[str | float]:
    """A key that puts seed-2 before seed-10."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", str(text))
    return [float(part) if n % 2 else part for n, part in enumerate(parts)]


def _is_run(files: set[str]) -> bool:
    return bool(files & {RUN_FILE, METRICS_FILE})


def _walk(tops: Sequence[Path], problems: list[str]) -> Iterator[tuple[Path, set[str]]]:
    """Each folder once, however many links or `tops` lead to it, with its files of interest."""

    def note(error: OSError) -> None:
        problems.append(f"Left out: cannot read {error.filename}: {error.strerror}.")

    seen, count = set(), 0
    for top in tops:
        for path, folders, files in os.walk(top, onerror=note, followlinks=True):
            folder = Path(path)
            is_new = folder.resolve() not in seen
            seen.add(folder.resolve())
            folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
            if is_new and (wanted := {RUN_FILE, METRICS_FILE, *FINDINGS_FILES}.intersection(files)):
                if (count := count + 1) > MAX_FOLDERS:
                    raise MarlkitError(f"A report takes up to {MAX_FOLDERS:,} folders of results.")
                yield folder, wanted
