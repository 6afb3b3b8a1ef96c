"""Teaching a student to make, under noise, the choices that a teacher makes without it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from marlkit.core.actions import greedy_actions
from marlkit.core.algorithm import Algorithm, LearningConfig
from marlkit.core.batch import Batch
from marlkit.core.env import TeamEnv
from marlkit.core.episodes import Episodes
from marlkit.core.noise import add_noise
from marlkit.core.options import Count, Fraction, Positive
from marlkit.core.policy import Policy, acting
from marlkit.learning.batches import episodes_for
from marlkit.learning.optimiser import Optimiser
from marlkit.learning.progress import ReportProgress
from marlkit.learning.recording import record
from marlkit.learning.seeds import SeedRange
from marlkit.learning.targets import legal_log_softmax, masked_mean, take
from marlkit.smoothing.smoothed import SmoothedPolicy

ROUND_STEPS = 1024
"""Played in each round by the teacher, and again by the student under noise."""
ROUND_UPDATES = 50
ROUNDS_KEPT = 10
BATCH_STEPS = 512
NEAR_MISS_WEIGHT = 0.2
"""Of all the near misses together, beside 1 for the teacher's own episodes."""
LOUDEST = 3.0
"""Noise is 1 to this many times σ: the quiet places the boundaries, and the loud clears space."""


@dataclass(frozen=True, kw_only=True)
class DistillationConfig(LearningConfig):
    lr: Positive = 3e-3
    lr_end: Fraction = 0.02
    updates: Count
    doubt: float = 0.0
    """The weight of label smoothing, which leaves a student something to explore with."""


class Distillation(Algorithm):
    config: DistillationConfig

    def loss(self, batch: Batch) -> Tensor:
        mask = batch.observation.mask
        log_probabilities = legal_log_softmax(self.policy.scores(batch.observation), mask)
        taught = take(log_probabilities, batch.targets["labels"])
        gain = taught + self.config.doubt * (log_probabilities * mask).mean(-1)
        return -masked_mean(gain * batch.targets["weights"][..., None], batch.acted)


def distil(
    teacher: Policy,
    student: Policy,
    team: TeamEnv,
    config: DistillationConfig,
    rng: np.random.Generator,
    report: ReportProgress,
) -> None:
    """Train `student` in place, by DAgger (Ross et al., 2011) with noise of σ = `config.noise`."""
    learner = Distillation(student, config)
    optimiser = Optimiser(learner.train())
    for batch in _lessons(teacher, learner, team, rng):
        optimiser.step(batch)
        if optimiser.updates % ROUND_UPDATES == 0 or optimiser.updates == config.updates:
            report(optimiser.updates / config.updates, f"loss {optimiser.loss():.3f}")
    learner.eval()


def _lessons(
    teacher: Policy, learner: Distillation, team: TeamEnv, rng: np.random.Generator
) -> Iterator[Batch]:
    student, config, task = learner.policy, learner.config, team.spec
    rounds: deque[Batch] = deque(maxlen=ROUNDS_KEPT)
    length = float(task.horizon or ROUND_STEPS)

    def play(policy: Policy) -> Episodes:
        seeds = SeedRange.TRAINING.draw_seeds(rng, episodes_for(ROUND_STEPS, length, task))
        return Episodes(task, list(record(team, policy, seeds, greedy_actions)))

    def noisy(batch: Batch) -> Batch:
        sigma = config.noise * rng.uniform(1, LOUDEST, (len(batch.played), 1, 1))
        return replace(batch, observation=add_noise(batch.observation, task, sigma, rng))

    for update in range(config.updates):
        if update % ROUND_UPDATES == 0:
            # At first the near misses are the teacher's own, since the student knows nothing.
            sigma, seed = config.noise * (1 + LOUDEST) / 2, int(rng.integers(1 << 32))
            straying = SmoothedPolicy(student if update else teacher, sigma, votes=1, seed=seed)
            shown = play(teacher)
            labelled = _labelled(teacher, shown, play(straying.fitted_to(task)))
            rounds.append(labelled.single_steps() if student.window == 1 else labelled)
            length = shown.mean_length
            if not update:
                student.observe(noisy(rounds[0]))
        learner.progress = update / config.updates
        batch = rounds[rng.integers(len(rounds))]
        rows = BATCH_STEPS if student.window == 1 else episodes_for(BATCH_STEPS, length, task)
        yield noisy(batch.select(torch.from_numpy(rng.integers(len(batch.played), size=rows))))


def _labelled(teacher: Policy, shown: Episodes, near_misses: Episodes) -> Batch:
    """Both kinds of episode, with what the teacher would do at each step if it saw clearly."""
    batch = Batch.pad([*shown, *near_misses], reads_state=teacher.reads_state)
    batch = batch.to(teacher.input_device)
    with acting(teacher):
        scores = teacher.scores(batch.observation)
    legal = batch.observation.mask & batch.acted[..., None]
    weights = torch.ones_like(batch.rewards)
    weights[len(shown) :] = NEAR_MISS_WEIGHT * shown.steps / near_misses.steps
    batch = replace(batch, observation=replace(batch.observation, state=None))
    return batch.with_targets(
        labels=greedy_actions(scores, legal),
        weights=weights / weights[batch.played].mean(),
    )
