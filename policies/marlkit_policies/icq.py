"""ICQ (Yang et al., 2021): values of recorded actions alone, and imitation of the better ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from marlkit import Batch, Fraction, Positive, legal_log_softmax, masked_mean, option, take
from marlkit_policies.bc import imitation_loss
from marlkit_policies.offline_values import ActorWithValues, OfflineValueConfig
from marlkit_policies.q_learning import QLearning

MAX_LOG_WEIGHT = 3.0
"""So that a few steps cannot make up a whole batch."""


@dataclass(frozen=True, kw_only=True)
class ICQConfig(OfflineValueConfig):
    td_lambda: Fraction = 0.8
    temperature: Positive = option(0.5, "Lower imitates only the best recorded actions")
    value_temperature: Positive = option(1000.0, "The same for the targets, in units of reward")


class WeightedClone(ActorWithValues):
    stochastic = True


class ICQ(QLearning):
    Policy = WeightedClone
    Config = ICQConfig
    config: ICQConfig

    def loss(self, batch: Batch) -> Tensor:
        observation, config, unit = batch.observation, self.config, self.target.reward_unit
        logits = self.policy.scores(observation)
        with torch.no_grad():
            values = self.target.scores(observation)
            expected = (legal_log_softmax(logits, observation.mask).exp() * values).sum(-1)
            expected = expected * observation.present
            # A final observation has no recorded action, so the actor's stands in.
            recorded = take(values, batch.actions).where(batch.acted, expected)
            team = self.target.mix(recorded, batch.states)
            gain = team - self.target.mix(expected, batch.states)
            targets = _weights(gain / config.value_temperature, batch.played) * team * unit
            # Row n is the team's value if agent n alone had acted as the actor does.
            alone = torch.eye(recorded.shape[-1], dtype=torch.bool, device=recorded.device)[
                :, None, None
            ]
            others = self.target.mix(expected.where(alone, recorded), batch.states)
            advantages = (team - others).movedim(0, -1)
            spread = masked_mean(advantages.square(), batch.acted).sqrt().clamp(min=1e-8)
            weights = _weights(advantages / (spread * config.temperature), batch.acted)
        scores = self.values.scores(observation)
        return self.td_loss(batch, scores, targets) + imitation_loss(logits, batch, weights)


def _weights(log_weights: Tensor, where: Tensor) -> Tensor:
    """A softmax over the batch's entries `where`, scaled to a mean of 1; elsewhere 1."""
    weights = log_weights.clamp(-20, MAX_LOG_WEIGHT).exp()
    return torch.where(where, weights / masked_mean(weights, where), 1.0)
