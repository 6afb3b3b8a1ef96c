"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from marlkit.core.terminal import escape_control_characters

ReportProgress = Callable[[float, str], None]
"""Takes the share of the work that is done, and a note."""


def unreported(done: float, note: str) -> None:
    """The `ReportProgress` that shows nothing."""


@contextmanager
def progress_bar(title: str, shown: bool) -> Iterator[ReportProgress]:
    if not shown:
        yield unreported
        return
    bar = Progress(
        TextColumn("{task.description:<12}", markup=False),
        BarColumn(24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=4,
    )
    task = bar.add_task(escape_control_characters(title), total=1, note="")
    bar.start()
    try:
        yield lambda done, note: bar.update(
            task, completed=min(done, 1), note=escape_control_characters(note)
        )
    except BaseException:
        # Leave nothing behind, so that the error is the only line.
        bar.console.quiet = not bar.console.is_terminal
        bar.live.transient = True
        raise
    finally:
        bar.stop()
