"""Where batches come from, a round at a time. Several tasks take turns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from marlkit.core.algorithm import Algorithm, LearningConfig, OfflineConfig
from marlkit.core.batch import Batch
from marlkit.core.episodes import Episodes
from marlkit.core.noise import add_noise
from marlkit.core.options import Finite, Natural, Positive
from marlkit.data.buffer import ReplayBuffer
from marlkit.learning.batches import batch_of, draw, prepared, switch_task
from marlkit.learning.held_out import CHECKS, measure
from marlkit.learning.spreading import spare_blocks, spread, spread_task
from marlkit.learning.tasks import RewardScales

CALIBRATION_BATCHES = 16
ROUND_UPDATES = 10
"""Offline. An interrupted run goes back to the start of its round."""

Metrics = dict[str, float]
ReportMetrics = Callable[[Metrics, float | None], None]
"""Takes a row of metrics, and the score of the policy as it is now, if they give one."""


@dataclass(frozen=True)
class Position:
    """How far a source has come. With its buffers and generator, this decides what follows."""

    done: Natural = 0
    """Team steps played, or offline, batches given."""
    lengths: tuple[Positive, ...] = ()
    """The mean length of each task's latest episodes."""
    owed: tuple[Finite, ...] = ()
    """The steps that each task is yet to replay."""
    evaluations: Natural = 0


class Source[ConfigT: LearningConfig](ABC):
    """It also keeps the algorithm's `progress` and task current."""

    total: int
    """Of `position.done`."""

    def __init__(
        self, algorithm: Algorithm, config: ConfigT, scales: RewardScales, seed: int
    ) -> None:
        self.algorithm, self.config, self.scales = algorithm, config, scales
        self.rng, self.position = np.random.default_rng(seed), Position()
        self.buffers: list[ReplayBuffer] = []

    @abstractmethod
    def next_round(self, report: ReportMetrics) -> Iterator[Batch]: ...

    def after_update(self, loss: Callable[[], float], report: ReportMetrics) -> None:
        """Runs when the latest batch has been learned from. Asking for `loss` waits for a GPU."""

    def finish(self, report: ReportMetrics) -> None:
        """Runs after the last round."""


class OfflineSource(Source[OfflineConfig]):
    def __init__(
        self,
        algorithm: Algorithm,
        config: OfflineConfig,
        scales: RewardScales,
        seed: int,
        datasets: Sequence[Episodes],
        held_out: Sequence[Episodes],
    ) -> None:
        super().__init__(algorithm, config, scales, seed)
        self.total, self._datasets, self._held_out = config.updates, datasets, held_out
        self._spare = spare_blocks(algorithm.policy.spec, [data.spec for data in datasets])

    def next_round(self, report: ReportMetrics) -> Iterator[Batch]:
        algorithm, first, tasks = self.algorithm, self.position.done, len(self._datasets)
        if not first:
            self._calibrate()
        for update in range(first, min(first + ROUND_UPDATES, self.total)):
            algorithm.progress, self.position = update / self.total, Position(update + 1)
            batch = self._draw(update % tasks, self.config.noise)
            yield prepared(algorithm, algorithm.policy.in_hindsight(batch))

    def after_update(self, loss: Callable[[], float], report: ReportMetrics) -> None:
        switch_task(self.algorithm, self._datasets[0].spec)
        row: Metrics = {"updates": self.position.done, "loss": loss()}
        # True at the end of each tenth of the run.
        if self._held_out and self.position.done * CHECKS % self.total < CHECKS:
            measured = measure(self.algorithm, self._held_out, self.scales)
            report(row | measured.to_dict(), -measured.held_out_loss)
        else:
            report(row, None)

    def _calibrate(self) -> None:
        policy, tasks = self.algorithm.policy, range(len(self._datasets))
        for task in [*tasks] * CALIBRATION_BATCHES:
            policy.observe(self._draw(task))
        # A target return is the best that the policy has seen, which a sample would miss.
        for task in tasks if policy.reads_reward else ():
            data = self._datasets[task]
            best = data[int(data.returns.argmax())]
            policy.observe(batch_of(self.algorithm, data.spec, [best], self.scales[task]))

    def _draw(self, task: int, noise: float = 0.0) -> Batch:
        algorithm, data, rng = self.algorithm, self._datasets[task], self.rng
        episodes = draw(data, self.config.batch_steps, rng)
        batch = batch_of(algorithm, data.spec, episodes, self.scales[task])
        if noise:
            batch = replace(batch, observation=add_noise(batch.observation, data.spec, noise, rng))
        if self._spare:
            batch = spread(batch, algorithm.policy, self._spare, rng)
            switch_task(algorithm, spread_task(algorithm.policy.spec, data.spec))
        return batch
