"""What runs in a sweep's worker, here or on a cluster. It imports nothing that starts threads."""

import os
import pickle
import platform
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from marlkit.core.errors import MarlkitError

THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
MAX_RESULT_BYTES = 1 << 20


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    error: str | None = None
    traceback: str | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Order:
    call: bytes
    """Pickled, so that the function's imports follow the choice of threads."""
    record: Path
    """A file that the sweep has just written."""
    directory: Path
    """Where relative paths start."""


def execute(order: Order) -> Outcome:
    began = time.monotonic()
    try:
        result = _plain(_prepared(order)())
    except Exception as error:
        kind = "" if isinstance(error, MarlkitError) else f"{type(error).__name__}: "
        line = " ".join(f"{kind}{error}".split())
        return Outcome(None, line, traceback.format_exc(), time.monotonic() - began)
    return Outcome(result, seconds=time.monotonic() - began)


def _prepared(order: Order) -> Callable[[], Any]:
    if not order.record.exists():
        raise MarlkitError(
            f"The machine {platform.node()} cannot see {order.record}. The sweep's folder must be "
            "shared, at the same path on every machine."
        )
    with suppress(FileNotFoundError):
        os.chdir(order.directory)
    # Sums differ in their last bits with the number of threads, and so would every result.
    os.environ.update(dict.fromkeys(THREAD_COUNTS, "1"))
    # Ray stops a job as Ctrl-C does, which a cluster started in a shell's background ignores.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    call: Callable[[], Any] = pickle.loads(order.call)
    return call


def _plain(result: Any) -> Any:
    """As it will be read back, so that a resumed sweep gives what an unbroken one does."""
    from marlkit.core.results import Result

    @dataclass(frozen=True)
    class Returned(Result):
        value: Any

    text = msgspec.json.encode(Returned(result).to_dict()["value"], enc_hook=_number)
    if len(text) > MAX_RESULT_BYTES:
        raise MarlkitError("A job returns up to 1 MiB. Write the rest into its folder.")
    return msgspec.json.decode(text)


def _number(value: Any) -> Any:
    if not hasattr(value, "item"):
        raise MarlkitError(f"A job returns plain values, and not a {type(value).__name__}.")
    return value.item()
