"""Behaviour cloning: predict the recorded actions."""

from torch import Tensor

from marlkit import (
    Algorithm,
    Batch,
    NetworkPolicy,
    OfflineConfig,
    legal_log_softmax,
    masked_mean,
    take,
)


def imitation_loss(logits: Tensor, batch: Batch, weights: Tensor | float = 1.0) -> Tensor:
    """The cross-entropy over the legal actions, for the agents that acted."""
    log_probabilities = legal_log_softmax(logits, batch.observation.mask)
    return -masked_mean(weights * take(log_probabilities, batch.actions), batch.acted)


class Clone(NetworkPolicy):
    stochastic = True


class BC(Algorithm):
    Policy = Clone
    Config = OfflineConfig

    def loss(self, batch: Batch) -> Tensor:
        return imitation_loss(self.policy.scores(batch.observation), batch)
