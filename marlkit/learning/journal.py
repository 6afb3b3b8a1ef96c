"""What a run keeps as it goes: its metrics, its best policy and its checkpoints."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from marlkit.core.options import NonNegative, option
from marlkit.core.policy_file import POLICY_FILE, detached
from marlkit.learning.checkpoints import Checkpoint, Tally, restore
from marlkit.learning.metrics import MetricsLog, read_metrics
from marlkit.learning.optimiser import Optimiser
from marlkit.learning.run_folder import BEST_FILE, RUN_FILE, RunFolder
from marlkit.learning.sources import Metrics, Source


@dataclass(frozen=True, kw_only=True)
class JournalConfig:
    """None of these changes a result, so a resumed run may have others."""

    checkpoint_seconds: NonNegative = option(60.0, "Time between checkpoints in the run's folder")
    tensorboard: bool = option(False, "Also log the metrics for TensorBoard, in the run's folder")


class Journal:
    """A staged run writes only after its first update, so an immediate failure leaves no file."""

    def __init__(
        self,
        folder: RunFolder,
        config: JournalConfig,
        optimiser: Optimiser,
        source: Source[Any],
        stack: ExitStack,
    ) -> None:
        self.folder, self._config, self._stack = folder, config, stack
        self._optimiser, self._source, self._policy = optimiser, source, source.algorithm.policy
        # The run's own policy is in the middle of a round whenever a failure calls for a save.
        self._twin = deepcopy(self._policy)
        self._latest: Checkpoint | None = None
        self._best: Mapping[str, Tensor] | None = None
        self._log: MetricsLog | None = None
        tally, size = Tally(), 0
        self.curve: list[Metrics] = []
        self._on_disk: set[str] = set()
        if folder.has_checkpoint:
            tally, self._on_disk = restore(folder.checkpoint, optimiser, source)
            self.curve, size = read_metrics(folder.path, tally.rows)
            self._log = MetricsLog(folder.path, self.curve, size, config.tensorboard, stack)
        self._best_score, self._began = tally.best_score, time.monotonic() - tally.seconds
        self._saved_at = time.monotonic()

    def note(self, row: Metrics, score: float | None) -> None:
        self._begin_if_due()
        if self._log:
            self._log.add(row)
        self.curve.append(row)
        if score is not None and (self._best_score is None or score > self._best_score):
            self._best, self._best_score = detached(self._policy.state_dict()), score

    def mark(self) -> None:
        """The run is between two rounds, and could go on from here."""
        tally = Tally(len(self.curve), time.monotonic() - self._began, self._best_score)
        self._latest = Checkpoint.of(self._optimiser, self._source, tally)
        if self.curve:
            self._begin_if_due()
        if time.monotonic() - self._saved_at >= self._config.checkpoint_seconds:
            self.save()

    def save(self) -> bool:
        """Write the latest mark, if the run is under way. The policies go before the checkpoint."""
        if self._log is None or self._latest is None or (self.folder.path / RUN_FILE).exists():
            return False
        self._log.sync()
        self._save_best()
        if self._latest.header.updates:
            self._save_policy(self._latest.policy_weights, POLICY_FILE)
        self._latest.write(self.folder.checkpoint, self._on_disk)
        self._saved_at = time.monotonic()
        return True

    def finish(self) -> None:
        if self._log is None:
            self._begin()
        self._save_best()
        self.folder.finish(self._policy, time.monotonic() - self._began, self.curve)

    def _begin_if_due(self) -> None:
        if self._log is None and (self._optimiser.updates or not self.folder.is_staged):
            self._begin()
            self.save()

    def _begin(self) -> None:
        self.folder.begin()
        log = MetricsLog(self.folder.path, (), 0, self._config.tensorboard, self._stack)
        for row in self.curve:
            log.add(row)
        self._log = log

    def _save_best(self) -> None:
        if self._best is not None:
            self._save_policy(self._best, BEST_FILE)
            self._best = None

    def _save_policy(self, weights: Mapping[str, Tensor], name: str) -> None:
        self._twin.load_state_dict(weights)
        self._twin.reward_scales = self._policy.reward_scales
        self._twin.save(self.folder.path / name)
