"""Copies of an environment, spread over worker processes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.env import Frame, TeamEnv
from marlkit.core.spec import TeamSpec
from marlkit.envs.worker import Worker, close_together

Share = Callable[[], AbstractContextManager[TeamEnv]]
"""Opens one worker's copies, in that worker."""


class WorkerCopies(TeamEnv):
    """Of W workers, number c % W holds copy c. Each starts when a reset first needs it."""

    snapshot_obstacle: str | None = "Copies in worker processes have no snapshots: use workers=0"

    def __init__(
        self, spec: TeamSpec, shares: Sequence[Share], max_copies: int, hang_seconds: float
    ) -> None:
        self.spec, self.max_copies, self.processes = spec, max_copies, len(shares)
        self._shares, self._hang_seconds = shares, hang_seconds
        self._workers: list[Worker] = []

    def reset(self, seeds: NDArray[np.int64]) -> Frame:
        for share in self._shares[len(self._workers) : len(seeds)]:
            self._workers.append(Worker(share, self._hang_seconds))
        return self._call("reset", np.arange(len(seeds)), seeds)

    def step(self, actions: NDArray[np.int64], copies: NDArray[np.int64]) -> Frame:
        return self._call("step", copies, actions, copies // len(self._shares))

    def close(self) -> None:
        workers, self._workers = self._workers, []
        close_together(workers)

    def _call(self, method: str, copies: NDArray[np.int64], *arguments: NDArray[Any]) -> Frame:
        """Give each worker its rows of `arguments`, and join the frames that they return."""
        owners = copies % len(self._shares)
        asked = [(self._workers[owner], owners == owner) for owner in np.unique(owners)]
        for worker, rows in asked:
            worker.ask(method, *(argument[rows] for argument in arguments))
        frame = Frame.blank(self.spec, len(copies))
        for worker, rows in asked:
            for name, array in vars(worker.answer()).items():
                getattr(frame, name)[rows] = array
        return frame
