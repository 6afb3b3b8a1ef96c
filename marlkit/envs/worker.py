"""An object that lives in a process of its own.

loky starts the process as a fresh interpreter that does not run the main script again, so it is
safe beside threads and needs no `__main__` guard. Its executor does not suit: it replaces a
worker whose memory has grown, and leaves workers running when their parent is killed.
"""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle
from loky.backend import get_context

from marlkit.core.errors import MarlkitError
from marlkit.envs import guard
from marlkit.envs.failures import EnvError

CLOSING_SECONDS = 15.0
"""How long a worker may take to close its object, before it is killed."""
STARTING_SECONDS = 60.0
"""Added to the limit on a worker's first call, which waits for its imports."""
POLL_SECONDS = 0.2
SHOWN_FRAMES = 3


class Worker:
    """Enters the context `build()` in another process, and calls methods of what it yields."""

    def __init__(
        self, build: Callable[[], AbstractContextManager[Any]], hang_seconds: float
    ) -> None:
        try:
            pickled = cloudpickle.dumps(build)
        except (pickle.PicklingError, RuntimeError, TypeError) as error:
            raise MarlkitError(
                f"The factory cannot be sent to a worker process: {error}. Create that object "
                "inside the factory, or use workers=0."
            ) from error
        context = get_context("loky")
        self._pipe, far_end = context.Pipe()
        self._stacks, stacks = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(far_end, stacks, pickled), daemon=True)
        self._busy, self._hang_seconds, self._grace = False, hang_seconds, STARTING_SECONDS
        with far_end, stacks:
            self._process.start()
        self._guard = None if sys.platform == "win32" else _start_guard(self._process.pid)

    def ask(self, method: str, *arguments: Any) -> None:
        """Start a call. Its `answer` must be taken before the next."""
        self._busy = True
        with self._reporting_death():
            self._pipe.send((method, arguments))

    def answer(self) -> Any:
        """Wait for the call's result. Its warnings and its error are raised here."""
        with self._reporting_death():
            # Polls are counted, since the clock also runs while a job is suspended.
            waited = 0.0
            while not self._pipe.poll(POLL_SECONDS):
                waited += POLL_SECONDS
                # A dead worker's children may hold the pipe open.
                if not self._process.is_alive():
                    raise EOFError
                if waited >= self._hang_seconds + self._grace:
                    raise self._hang_error()
            reply = self._pipe.recv_bytes()
        self._busy, self._grace = False, 0.0
        result, error, cause, cautions = pickle.loads(reply)
        for message, category in cautions:
            warnings.warn(message, category, stacklevel=2)
        if error is not None:
            raise error from cause
        return result

    def start_closing(self) -> None:
        if self._busy:
            self._process.terminate()
        else:
            with suppress(OSError):
                self._pipe.send(None)

    def finish_closing(self) -> None:
        """Wait for the process to end, and end whatever it started and left running."""
        try:
            self._await_exit()
        finally:
            self._process.terminate()
            if sys.platform != "win32":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join()
            self._pipe.close()
            self._stacks.close()
            if self._guard:
                self._guard.kill()
                self._guard.communicate()

    def _await_exit(self) -> None:
        # One long join would wait for the worker's children too.
        deadline = time.monotonic() + CLOSING_SECONDS
        while self._process.is_alive() and time.monotonic() < deadline:
            self._process.join(POLL_SECONDS)

    @contextmanager
    def _reporting_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            self._await_exit()
            code = self._process.exitcode
            cause = f" ({signal.strsignal(-code)})" if code and code < 0 else ""
            raise MarlkitError(
                f"A worker process died, with exit code {code}{cause}{self._place()}. Its "
                "environment crashed, or it was killed, as when memory runs out."
            ) from None

    def _hang_error(self) -> MarlkitError:
        if sys.platform != "win32":
            os.kill(self._process.pid, signal.SIGUSR1)
            self._stacks.poll(5 * POLL_SECONDS)
        return MarlkitError(
            f"A worker process hung for {self._hang_seconds:g} seconds{self._place()}. If its "
            "environment is only slow, raise hang_seconds (--hang-seconds)."
        )

    def _place(self) -> str:
        """The innermost frames of the stack that the worker has dumped, if it has."""
        dump = b""
        while sys.platform != "win32" and self._stacks.poll(POLL_SECONDS):
            if not (more := os.read(self._stacks.fileno(), 1 << 16)):
                break
            dump += more
        lines = dump.decode(errors="replace").splitlines()
        frames = [line.removeprefix("  File ") for line in lines if line.startswith("  File ")]
        return f", at {', from '.join(frames[:SHOWN_FRAMES])}" if frames else ""


def close_together(workers: Iterable[Worker]) -> None:
    """They close side by side, and an interruption still ends them all."""
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.finish_closing)
            worker.start_closing()


def _start_guard(worker: int) -> subprocess.Popen[bytes]:
    # In a session of its own, so that it outlives a signal to this process's whole group.
    return subprocess.Popen(
        [sys.executable, "-I", "-S", guard.__file__, str(worker), str(CLOSING_SECONDS)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _serve(pipe: Connection, stacks: Connection, pickled: bytes) -> None:
    """The worker's whole life. It ends when told to, or when the parent is gone."""
    if sys.platform != "win32":
        # Ctrl-C then reaches the parent alone, and one signal reaches all that is started here.
        os.setsid()
        # These work even while compiled code holds the interpreter's lock.
        faulthandler.enable(stacks.fileno(), all_threads=False)
        faulthandler.register(signal.SIGUSR1, stacks.fileno(), all_threads=False)
    signal.signal(signal.SIGTERM, _leave)
    # Standard output is for the parent's results.
    os.dup2(2, 1)
    # It is a daemon so that Python's exit ends it, but its object may need processes too.
    multiprocessing.current_process().daemon = False
    with ExitStack() as stack:
        served = None
        for method, arguments in _requests(pipe):
            result = cause = None
            error: BaseException | None = None
            with warnings.catch_warnings(record=True) as caught:
                try:
                    served = served or stack.enter_context(pickle.loads(pickled)())
                    result = getattr(served, method)(*arguments)
                except EnvError as raised:
                    error, cause = raised, raised.__cause__ and _portable(raised.__cause__)
                except Exception as raised:
                    error = _portable(raised)
            cautions = [(str(each.message), each.category) for each in caught]
            with suppress(BrokenPipeError):
                pipe.send_bytes(cloudpickle.dumps((result, error, cause, cautions)))
        # The guard's signal must not interrupt the closing that it asks for.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _requests(pipe: Connection) -> Iterator[tuple[str, tuple[Any, ...]]]:
    with suppress(EOFError, ConnectionResetError):
        yield from iter(pipe.recv, None)


def _leave(*_: object) -> NoReturn:
    """Unwind, which closes the object. A second signal must not interrupt that."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(1)


def _portable(error: BaseException) -> BaseException:
    """`error` with its traceback as a note, or a stand-in if pickling does not bring it back."""
    try:
        copy: BaseException = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy
