"""Where jobs run: in processes on this machine, or on a Ray cluster."""

import logging
import math
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol
from urllib.parse import urlsplit

from loky import cpu_count

from marlkit.core.errors import MarlkitError
from marlkit.envs.worker import CLOSING_SECONDS, Worker, close_together
from marlkit.experiments import job_process
from marlkit.experiments.job_process import Order, Outcome

CONNECTING_SECONDS = 10.0


class Pool(Protocol):
    size: int

    def submit(self, order: Order) -> Future[Outcome]:
        """The future raises only if the job's process is lost."""

    def close(self) -> None:
        """Interrupt the jobs that still run, and give them time to save."""


@contextmanager
def open_pool(workers: int | None, ray: str | None) -> Iterator[Pool]:
    with closing(LocalPool(workers) if ray is None else RayPool(ray, workers)) as pool:
        yield pool


class LocalPool:
    """A pipe to each process, since one death breaks the whole of an executor's shared queue."""

    def __init__(self, size: int | None) -> None:
        self.size: int = size or cpu_count()
        self._latest: dict[Worker, Future[Outcome]] = {}
        self._listeners = ThreadPoolExecutor(self.size)

    def submit(self, order: Order) -> Future[Outcome]:
        worker = self._idle() or Worker(partial(nullcontext, _Executor()), math.inf)
        # If it died while idle, its answer says so too.
        with suppress(MarlkitError):
            worker.ask("execute", order)
        self._latest[worker] = self._listeners.submit(worker.answer)
        return self._latest[worker]

    def _idle(self) -> Worker | None:
        for worker, future in list(self._latest.items()):
            if future.done() and future.exception():
                del self._latest[worker]
                worker.finish_closing()
        return next((worker for worker, future in self._latest.items() if future.done()), None)

    def close(self) -> None:
        with self._listeners:
            close_together(self._latest)


class _Executor:
    execute = staticmethod(job_process.execute)


class RayPool:
    def __init__(self, address: str, size: int | None) -> None:
        try:
            import ray
        except ImportError:
            raise MarlkitError("A cluster needs Ray: install marlkit's `ray` extra.") from None
        self._ray: Any = ray
        self._is_connected_here = not ray.is_initialized()
        if self._is_connected_here:
            try:
                _knock(address)
                ray.init(address, logging_level=logging.ERROR)
            except (OSError, RuntimeError, ValueError) as error:
                raise MarlkitError(f"Cannot join the Ray cluster at {address}: {error}") from None
        self.size: int = size or max(1, int(self._ray.cluster_resources().get("CPU", 0)))
        # The sweep itself tries again, as it does on this machine.
        self._execute = self._ray.remote(num_cpus=1, max_retries=0)(job_process.execute)
        self._tasks: dict[Future[Outcome], Any] = {}

    def submit(self, order: Order) -> Future[Outcome]:
        self._tasks = {future: task for future, task in self._tasks.items() if not future.done()}
        task = self._execute.remote(order)
        future: Future[Outcome] = task.future()
        self._tasks[future] = task
        return future

    def close(self) -> None:
        try:
            for force in (False, True):
                for future, task in self._tasks.items():
                    if not future.done():
                        self._ray.cancel(task, force=force)
                wait(self._tasks, CLOSING_SECONDS)
        finally:
            if self._is_connected_here:
                self._ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself tries a wrong address for minutes, and takes "local" as an order to start."""
    if address != "auto":
        place = urlsplit(address if "://" in address else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError("an address is HOST:PORT, or auto.")
        socket.create_connection((place.hostname, place.port), CONNECTING_SECONDS).close()
