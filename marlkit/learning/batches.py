"""Episodes made into the batches that a loss sees."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from marlkit.core.algorithm import Algorithm
from marlkit.core.batch import Batch
from marlkit.core.episodes import Episode, Episodes
from marlkit.core.policy import switch_policies
from marlkit.core.spec import TeamSpec

FEWEST_EPISODES = 4
"""In a round or a batch: the steps of one episode are too much alike to learn from alone."""
MOST_BYTES = 512 << 20
"""In a round or a batch of more than one episode, where observations are large."""


def episodes_for(steps: int, mean_length: float, spec: TeamSpec) -> int:
    episode_bytes = 4 * (spec.size * spec.features + spec.state_size) * mean_length
    wanted = max(FEWEST_EPISODES, round(steps / mean_length))
    return max(1, min(wanted, int(MOST_BYTES / max(episode_bytes, 1))))


def draw(stored: Episodes, steps: int, rng: np.random.Generator) -> list[Episode]:
    count = min(episodes_for(steps, stored.mean_length, stored.spec), len(stored))
    return [stored[index] for index in rng.choice(len(stored), count, replace=False).tolist()]


def batch_of(
    algorithm: Algorithm, task: TeamSpec, episodes: Sequence[Episode], reward_scale: float
) -> Batch:
    """It also makes `task` the algorithm's, since a batch stays at its own task's sizes."""
    switch_task(algorithm, task)
    batch = Batch.pad(episodes, reads_state=algorithm.policy.reads_state)
    batch = batch.to(algorithm.policy.input_device)
    return batch if reward_scale == 1 else replace(batch, rewards=batch.rewards * reward_scale)


def switch_task(algorithm: Algorithm, task: TeamSpec) -> None:
    if algorithm.policy.task is not task:
        switch_policies(algorithm, task)


def prepared(algorithm: Algorithm, batch: Batch) -> Batch:
    with torch.no_grad():
        return algorithm.prepare(batch)
