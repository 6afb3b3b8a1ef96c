"""A program that ends a worker whose parent has died: `python guard.py WORKER_ID SECONDS`.

A thread in the worker would not do, since a hang in compiled code can hold the interpreter's lock.
"""

import os
import signal
import sys
import time
from contextlib import suppress


def guard(worker: int, closing_seconds: float) -> None:
    # The parent holds the other end, and never writes.
    sys.stdin.read()
    deadline = time.monotonic() + closing_seconds
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.05)
            os.kill(worker, 0)
    with suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)


if __name__ == "__main__":
    guard(int(sys.argv[1]), float(sys.argv[2]))
