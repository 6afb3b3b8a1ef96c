"""`report`."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from marlkit.core.errors import MarlkitError
from marlkit.core.files import check_output_folder, in_use, write_atomically, writing
from marlkit.core.options import Seed, checked
from marlkit.core.output_directories import lock_directory
from marlkit.core.results import Result
from marlkit.core.terminal import escape_control_characters
from marlkit.envs.opening import EnvLike
from marlkit.learning.progress import progress_bar
from marlkit.reports import exports
from marlkit.reports.comparison import SIMULATOR_NOTE, Task, compare, over_tasks, task_names
from marlkit.reports.folders import Contents, read_folders
from marlkit.reports.layout import SIGNATURE, render
from marlkit.reports.marl_eval import marl_eval_data
from marlkit.reports.measuring import Plan, identify_envs
from marlkit.reports.stored_findings import REDO
from marlkit.reports.tables import markdown_table

Place = str | PathLike[str]

DEFAULT_OUT, PAGE_FILE = "runs/report", "report.html"
EXPORTS = ("summary.csv", "runs.csv", "curves.csv", "findings.csv", "marl-eval.json")
STILLS_A_PAGE, FEWEST_STILLS, MOST_STILLS = 1000, 16, 160


@dataclass(frozen=True)
class Report(Result):
    page: str
    exports: tuple[str, ...] = field(repr=False)
    runs: int
    groups: tuple[dict[str, Any], ...] = field(repr=False)
    """The rows of the summary's CSV."""
    problems: tuple[str, ...]
    """What could not be read, played or drawn. The page names these too."""
    notes: tuple[str, ...] = field(repr=False)
    """Why results are credited to no run, and which certificates must be redone."""

    def summary(self) -> str:
        def cell(row: dict[str, Any], name: str, form: str) -> str:
            value, low, high = (row[f"{name}_{part}"] for part in ("iqm", "low", "high"))
            interval = "" if low is None else f" ({low:{form}} to {high:{form}})"
            return "" if value is None else f"{value:{form}}{interval}"

        rows = [
            (
                row["task"],
                row["group"],
                row["seeds"],
                row["episodes"] or "",
                cell(row, "return", ".2f"),
                cell(row, "win_rate", ".1%"),
            )
            for row in self.groups
        ]
        headings = ["Task", "Group", "Seeds", "Episodes", "Return: IQM (95%)", "Win rate"]
        simulated = dict.fromkeys(row["task"] for row in self.groups if row["simulator"])
        parts = [
            markdown_table(headings, rows) if rows else "",
            f"{', '.join(simulated)}: {SIMULATOR_NOTE}" if simulated else "",
            "\n".join(map(escape_control_characters, self.problems + self.notes)),
            f"The report is {self.page}",
        ]
        return "\n\n".join(filter(None, parts))


def report(
    runs: Place | Iterable[Place],
    out: Place = DEFAULT_OUT,
    *,
    env: EnvLike | Sequence[EnvLike] = (),
    episodes: int = 32,
    seed: int = 0,
    title: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Report:
    """Write one HTML page about some runs, and their numbers as CSV and as marl-eval's JSON.

    Args:
        runs: Folders, which are searched for runs, certificates and attacks.
        out: The page, if it ends in .html, or else a folder for report.html. The exports go
            beside the page. An earlier report is replaced.
        env: Your own environments, for the runs that learned in them. A report opens no
            stored name that imports code, and a run in a factory's environment has no name.
        episodes: Of random play, and of each finished run whose policy no evaluation.json has the
            checksum of. With 0, nothing is played.
        seed: Of those episodes, and of the replay.
        title: By default, the names of the folders.
        overwrite: Also replace files that are not an earlier report's.
    """
    roots = _paths(runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs])
    episodes = checked("episodes", episodes, Annotated[int, Meta(ge=0, le=100_000)])
    seed, (page,) = checked("seed", seed, Seed), _paths([out])
    page = page if page.suffix.lower() in (".html", ".htm") else page / PAGE_FILE
    places = [page.with_name(f"{page.stem}-{name}") for name in EXPORTS]
    _check_free(page, places, overwrite)
    contents = read_folders(roots)
    stills = STILLS_A_PAGE // max(len(task_names(contents.runs)), 1)
    envs = identify_envs(env if isinstance(env, Sequence) and not isinstance(env, str) else [env])
    plan = Plan(episodes, seed, envs, min(max(stills, FEWEST_STILLS), MOST_STILLS))
    for identity in envs:
        names = (each.name for each in contents.envs.values())
        if identity.name not in names and not identity.find_match(contents.envs.values()):
            raise MarlkitError(f"None of the runs is of the environment {identity.name!r}.")
    # The page's own directory is not locked, since it may be that of a running job.
    staging = page.with_name(f".{page.name}.staging")
    with lock_directory(staging, "report"), progress_bar("Reporting", progress) as show:
        tasks = compare(contents, plan, lambda done, note: show(0.8 * done, note))
        show(0.8, "drawing")
        texts = dict(zip(places, _exports(contents, tasks), strict=True))
        files = {place: _encoded(text) for place, text in texts.items() if text}
        downloads = {place.name: content for place, content in files.items()}
        html = render(title or _title(roots), contents, tasks, over_tasks(tasks), downloads)
        show(1, "")
        # The page first, since it marks the rest as a report's.
        _replace_files({page: _encoded(html), **files}, staging)
        for stale in texts.keys() - files.keys():
            stale.unlink(missing_ok=True)
    problems = [f"{task.name}: {each}" for task in tasks for each in task.measured.problems]
    return Report(
        page=str(page),
        exports=tuple(map(str, files)),
        runs=len(contents.runs),
        groups=tuple(exports.summary_records(tasks)),
        problems=(*contents.problems, *problems),
        notes=_list_notes(contents),
    )


def _list_notes(contents: Contents) -> tuple[str, ...]:
    counts = Counter({filed.result: filed.note for filed in contents.uncredited}.values())
    notes = [f"Results credited to no run: {count:,}. {note}" for note, count in counts.items()]
    stale = (filed.place for filed in contents.uncredited if REDO in filed.finding.condition)
    return (*notes, *(f"{place}: {REDO}." for place in dict.fromkeys(stale)))


def _paths(given: Iterable[Any]) -> list[Path]:
    places = list(given)
    if not places or not all(isinstance(place, str | PathLike) for place in places):
        raise MarlkitError("`runs` is the path of a folder, or a list of them, and `out` a path.")
    return [Path(place) for place in places]


def _check_free(page: Path, others: Sequence[Path], overwrite: bool) -> None:
    check_output_folder(page.parent, overwrite=True)
    if page.is_file():
        with page.open("rb") as file:
            overwrite |= SIGNATURE.encode() in file.read(1024)
    for place in (page, *others):
        if place.is_dir() or (place.exists() and not overwrite):
            raise in_use(place)


def _replace_files(files: Mapping[Path, bytes], staging: Path) -> None:
    """Replace none of `files` until all of them are written."""
    try:
        for path, content in files.items():
            write_atomically(staging / path.name, content)
        for path in files:
            with writing(path):
                (staging / path.name).replace(path)
    finally:
        for path in files:
            (staging / path.name).unlink(missing_ok=True)


def _exports(contents: Contents, tasks: Sequence[Task]) -> list[str]:
    """In the order of EXPORTS. One with nothing to say is empty."""
    tables = (
        exports.summary_records(tasks),
        exports.run_records(tasks),
        exports.curve_records(tasks),
        exports.finding_records(tasks, contents.uncredited),
    )
    raw = marl_eval_data(tasks)
    return [*map(exports.as_csv, tables), json.dumps(raw, allow_nan=False) if raw else ""]


def _title(roots: Sequence[Path]) -> str:
    names = list(dict.fromkeys(root.resolve().name for root in roots if root.is_dir()))
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} other folders"


def _encoded(text: str) -> bytes:
    # A folder's name need not be valid Unicode.
    return text.encode(errors="backslashreplace")
