"""The sources of batches that play in environments."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import numpy as np
import torch

from marlkit.core.actions import greedy_actions
from marlkit.core.algorithm import Algorithm, OnlineConfig, OnPolicyConfig, ReplayConfig
from marlkit.core.batch import Batch
from marlkit.core.env import UNDECIDED, TeamEnv
from marlkit.core.episodes import Ending, Episodes
from marlkit.data.buffer import ReplayBuffer
from marlkit.learning.batches import batch_of, draw, episodes_for, prepared, switch_task
from marlkit.learning.noisy_env import NoisyEnv
from marlkit.learning.playing import evaluation_of, play
from marlkit.learning.recording import record
from marlkit.learning.seeds import SeedRange
from marlkit.learning.sources import Metrics, Position, ReportMetrics, Source
from marlkit.learning.tasks import RewardScales


class OnlineSource[ConfigT: OnlineConfig](Source[ConfigT]):
    """In a round, each task plays as many whole episodes as should make up `round_steps`."""

    def __init__(
        self,
        algorithm: Algorithm,
        config: ConfigT,
        scales: RewardScales,
        seed: int,
        envs: Sequence[TeamEnv],
    ) -> None:
        super().__init__(algorithm, config, scales, seed)
        self.total, self.envs, self._seed = config.steps, envs, seed
        lengths = tuple(float(env.spec.horizon or config.round_steps) for env in envs)
        self.position = Position(lengths=lengths, owed=(0.0,) * len(envs))

    @abstractmethod
    def batches(self, played: Sequence[Episodes]) -> Iterator[Batch]:
        """What to learn from, now that each task has played."""

    def next_round(self, report: ReportMetrics) -> Iterator[Batch]:
        position, config = self.position, self.config
        if position.evaluations * self.total <= position.done * config.evaluations:
            self._evaluate(report)
        self.algorithm.progress = position.done / self.total
        played = [self._play(task) for task in range(len(self.envs))]
        self.scales.measure(played, exactly=False)
        self.position = replace(
            self.position,
            done=position.done + sum(episodes.steps for episodes in played),
            lengths=tuple(episodes.mean_length for episodes in played),
        )
        rows = list(map(_compute_metrics, played))
        self._report(report, rows, None if config.evaluations else "mean_return")
        return self.batches(played)

    def finish(self, report: ReportMetrics) -> None:
        self._evaluate(report)

    def observed(self, task: int, episodes: Episodes) -> Batch:
        batch = batch_of(self.algorithm, episodes.spec, list(episodes), self.scales[task])
        if self.config.rescale:
            self.algorithm.policy.observe(batch)
        return batch

    def _play(self, task: int) -> Episodes:
        algorithm, config, rng, env = self.algorithm, self.config, self.rng, self.envs[task]
        switch_task(algorithm, env.spec)
        if config.noise or config.held_noise:
            env = NoisyEnv(env, config, rng, on_state=algorithm.policy.reads_state)
        length, left = self.position.lengths[task], self.total - self.position.done
        count = min(
            episodes_for(config.round_steps, length, env.spec),
            math.ceil(left / len(self.envs) / length),
        )
        seeds = SeedRange.TRAINING.draw_seeds(rng, count)
        explore = partial(algorithm.explore, rng=rng)
        return Episodes(env.spec, list(record(env, algorithm.policy, seeds, explore)))

    def _evaluate(self, report: ReportMetrics) -> None:
        """On the same episodes each time, and without the generator that learning draws from."""
        if not self.config.evaluations:
            return
        seeds = SeedRange.VALIDATION.derive_seeds(self._seed, self.config.evaluation_episodes)
        rows = []
        for env in self.envs:
            switch_task(self.algorithm, env.spec)
            result = evaluation_of(play(env, self.algorithm.policy, seeds, greedy_actions))
            wins = {} if result.win_rate is None else {"greedy_win_rate": result.win_rate}
            rows.append({"greedy_return": result.mean_return, **wins})
        passed = self.position.done * self.config.evaluations // self.total
        self.position = replace(self.position, evaluations=passed + 1)
        # Before the first round, the tasks' returns may not yet be in one range.
        is_comparable = self.position.done or len(rows) == 1 or None not in self.scales.factors
        self._report(report, rows, "greedy_return" if is_comparable else None)

    def _report(
        self, report: ReportMetrics, rows: Sequence[Metrics], scored_by: str | None
    ) -> None:
        """One row, with the means over the tasks, and each task's own where there are several."""
        switch_task(self.algorithm, self.envs[0].spec)
        joined: Metrics = {"steps": self.position.done}
        for name in dict.fromkeys(name for row in rows for name in row):
            each = {f"{name}/{task}": row[name] for task, row in enumerate(rows) if name in row}
            joined |= {name: float(np.mean(list(each.values()))), **(each if rows[1:] else {})}
        scaled = [row[scored_by] * self.scales[n] for n, row in enumerate(rows) if scored_by]
        report(joined, sum(scaled) if scaled else None)


def _compute_metrics(episodes: Episodes) -> Metrics:
    """Aborted episodes are left out, as in `evaluation_of`."""
    is_complete = episodes.endings != Ending.TRUNCATED_UNSEEN
    metrics = {"mean_return": float(episodes.returns[is_complete | ~is_complete.any()].mean())}
    if (episodes.won != UNDECIDED).any():
        metrics["win_rate"] = float((episodes.won[is_complete] == 1).mean())
    return metrics


class OnPolicySource(OnlineSource[OnPolicyConfig]):
    def batches(self, played: Sequence[Episodes]) -> Iterator[Batch]:
        # All are prepared before any update, so that each is valued by the policy that played it.
        wholes = [prepared(self.algorithm, self.observed(*each)) for each in enumerate(played)]
        for _ in range(self.config.epochs):
            for turn in zip_longest(*map(self._minibatches, wholes)):
                for env, batch in zip(self.envs, turn, strict=True):
                    if batch is not None:
                        switch_task(self.algorithm, env.spec)
                        yield batch

    def _minibatches(self, whole: Batch) -> Iterator[Batch]:
        rows = len(whole.rewards)
        parts = np.array_split(self.rng.permutation(rows), min(self.config.minibatches, rows))
        return (whole.select(torch.from_numpy(part)) for part in parts)


class ReplaySource(OnlineSource[ReplayConfig]):
    def __init__(
        self,
        algorithm: Algorithm,
        config: ReplayConfig,
        scales: RewardScales,
        seed: int,
        envs: Sequence[TeamEnv],
    ) -> None:
        super().__init__(algorithm, config, scales, seed, envs)
        most_bytes = config.buffer_gib * 2**30 / len(envs)
        self.buffers = [ReplayBuffer(env.spec, config.buffer_steps, most_bytes) for env in envs]

    def batches(self, played: Sequence[Episodes]) -> Iterator[Batch]:
        config, owed, stored = self.config, list(self.position.owed), []
        for task, episodes in enumerate(played):
            self.observed(task, episodes)
            stored.append(self.buffers[task].add(episodes))
            owed[task] += config.replay_ratio * episodes.steps
        while max(owed) > 0:
            task = int(np.argmax(owed))
            drawn = draw(stored[task], config.batch_steps, self.rng)
            batch = batch_of(self.algorithm, stored[task].spec, drawn, self.scales[task])
            # An episode that was aborted at once has no step to learn from.
            owed[task] -= max(1, sum(episode.known_steps for episode in drawn))
            yield prepared(self.algorithm, batch)
        self.position = replace(self.position, owed=tuple(owed))
