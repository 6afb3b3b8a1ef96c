"""A stand-in for a game's process, and a way to see that none is left."""

import fcntl
import subprocess
import time


def start_game(lock, **options):
    """A process that holds `lock` for as long as it lives."""
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        return subprocess.Popen(["sleep", "600"], stdin=file, **options)


def games_run(lock):
    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def eventually(condition):
    """A killed process takes a moment to go."""
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.02)
    return False
