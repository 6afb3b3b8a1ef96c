"""Rows of a batch, shared among threads.

Numba's own threads would not do: starting them overrides torch's number of threads, and kills a
process that is forked afterwards.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from numba.core import config

THREADS: int = config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
"""The cores that this process may use, unless the variable of that name says otherwise."""
UNITS_PER_THREAD = 400
"""Less work than this takes longer to hand over than to do."""


def share_rows(work: Callable[[int, int], object], rows: int, units: int) -> None:
    """Call `work(start, stop)`, which releases the GIL, over all rows of `units` units each."""
    threads = max(1, min(THREADS, rows * units // UNITS_PER_THREAD))
    bounds = [rows * thread // threads for thread in range(threads + 1)]
    others = [_pool(os.getpid()).submit(work, *bounds[i : i + 2]) for i in range(1, threads)]
    try:
        work(0, bounds[1])
    finally:
        for other in others:
            other.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork leaves the threads behind."""
    return ThreadPoolExecutor(THREADS - 1, "smac-sim")
