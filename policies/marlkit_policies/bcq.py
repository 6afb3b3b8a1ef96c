"""Discrete BCQ (Fujimoto et al., 2019): QMIX among the actions that the data makes likely."""

from dataclasses import dataclass

import torch
from torch import Tensor

from marlkit import Batch, Fraction, Memory, Observation, legal_log_softmax, option
from marlkit_policies.bc import imitation_loss
from marlkit_policies.offline_values import (
    ActorWithValues,
    OfflineNetworkConfig,
    OfflineValueConfig,
)
from marlkit_policies.q_learning import QLearning


@dataclass(frozen=True, kw_only=True)
class ConstrainedConfig(OfflineNetworkConfig):
    threshold: Fraction = option(0.3, "An action must be this likely, relative to the likeliest")


class ConstrainedPolicy(ActorWithValues):
    """Scores are action values, with the unlikely actions' put below all others."""

    Config = ConstrainedConfig
    config: ConstrainedConfig

    def initial_memory(self, episodes: int, agents: int) -> Memory:
        return 2 * super().initial_memory(episodes, agents)

    def forward(self, observation: Observation, memory: Memory) -> tuple[Tensor, Memory]:
        half = len(memory) // 2
        logits, own = super().forward(observation, memory[:half])
        values, theirs = self.values(observation, memory[half:])
        lowest = values.amin(-1, keepdim=True) - 1
        return values.where(self.likely(logits, observation.mask), lowest), own + theirs

    @torch.no_grad()
    def likely(self, logits: Tensor, mask: Tensor) -> Tensor:
        chances = legal_log_softmax(logits, mask).exp()
        return mask & (chances >= self.config.threshold * chances.amax(-1, keepdim=True))


class BCQ(QLearning):
    Policy = ConstrainedPolicy
    Config = OfflineValueConfig
    policy: ConstrainedPolicy

    def loss(self, batch: Batch) -> Tensor:
        observation = batch.observation
        logits, scores = self.policy.network_scores(observation), self.values.scores(observation)
        best = self.best_values(batch, scores, self.policy.likely(logits, observation.mask))
        return self.td_loss(batch, scores, best) + imitation_loss(logits, batch)
