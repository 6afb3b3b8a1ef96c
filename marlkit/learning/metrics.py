"""A run's metrics as they arrive: a line of JSON each, and TensorBoard's events if wanted."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import msgspec

from marlkit.core.errors import MarlkitError
from marlkit.core.files import damaged, stamp, writing
from marlkit.learning.sources import Metrics

METRICS_FILE, TENSORBOARD_FOLDER = "metrics.jsonl", "tensorboard"
EVENT_FILES = "events.out.tfevents.*"
CLOCKS = ("steps", "updates")
MAX_LINE_BYTES = 1 << 20


def check_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise MarlkitError('Logging to TensorBoard needs it: pip install "marlkit[tensorboard]".')


def read_metrics(folder: Path, rows: int) -> tuple[list[Metrics], int]:
    """The first `rows` rows, and their size in bytes."""
    path = folder / METRICS_FILE
    try:
        with path.open("rb") as file:
            lines = list(islice(iter(lambda: file.readline(MAX_LINE_BYTES), b""), rows))
        decoded = [msgspec.json.decode(line, type=dict[str, int | float | str]) for line in lines]
    except (OSError, msgspec.DecodeError) as error:
        raise damaged(path, "log of metrics", error) from None
    if len(lines) < rows:
        raise damaged(path, "log of metrics", f"it has {len(lines)} lines of {rows}")
    own = stamp("metrics")
    curve = [{k: v for k, v in row.items() if k not in own} for row in decoded]
    return msgspec.convert(curve, list[dict[str, int | float]]), sum(map(len, lines))


class MetricsLog:
    """Goes on from the `kept` rows, which take `size` bytes. Any after them are dropped."""

    def __init__(
        self, folder: Path, kept: Sequence[Metrics], size: int, tensorboard: bool, stack: ExitStack
    ) -> None:
        self._path, self._board = folder / METRICS_FILE, None
        with writing(self._path):
            self._file = stack.enter_context(self._path.open("ab", buffering=0))
            self._file.truncate(size)
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            for events in (folder / TENSORBOARD_FOLDER).glob(EVENT_FILES):
                events.unlink()
            self._board = stack.enter_context(SummaryWriter(folder / TENSORBOARD_FOLDER))
            for row in kept:
                self._show(row)

    def add(self, row: Metrics) -> None:
        line = memoryview(msgspec.json.encode(row | stamp("metrics")) + b"\n")
        with writing(self._path):
            # On a full disk, the first write is short, and the second fails.
            while line:
                line = line[self._file.write(line) :]
        self._show(row)

    def sync(self) -> None:
        with writing(self._path):
            os.fsync(self._file.fileno())

    def _show(self, row: Metrics) -> None:
        clock = next(row[name] for name in CLOCKS if name in row)
        for name in row.keys() - CLOCKS if self._board else ():
            self._board.add_scalar(name, row[name], clock)  # type: ignore[union-attr]
