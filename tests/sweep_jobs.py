"""Functions for jobs. They import little, so that their workers start quickly."""

import os
import signal
import time
from pathlib import Path

from processes import start_game


def note(folder, value=0, after=()):
    """Logs its call in the working directory, and adds its value to those of `after`."""
    with Path("calls").open("a") as calls:
        print(folder.name, file=calls)
    total = value + sum(int((each / "total").read_text()) for each in after)
    (folder / "total").write_text(str(total))
    return total


def read(folder, file):
    return file.read_text()


def give(folder, value):
    return {"value": value, "odd": (float("inf"), float("nan"))}


def fail_until_mended(folder, how):
    note(folder)
    if Path("mended").exists():
        return "fine"
    if how == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "returns an object":
        return object()
    raise ZeroDivisionError("its own\nwords")


def hang(folder):
    """With a process of its own. Both hold the file "lock" for as long as they live."""
    game = start_game(Path("lock"))
    try:
        (folder / "started").touch()
        while True:
            time.sleep(0.05)
    finally:
        game.kill()
        (folder / "saved").touch()


def count_threads(folder):
    import numba
    import torch

    return torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS
