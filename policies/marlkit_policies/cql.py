"""CQL (Kumar et al., 2020): QMIX, with the values of unrecorded actions pushed down."""

from dataclasses import dataclass

from torch import Tensor

from marlkit import Batch, NonNegative, option
from marlkit_policies.bc import imitation_loss
from marlkit_policies.offline_values import OfflineNetworkConfig, OfflineValueConfig
from marlkit_policies.q_learning import QLearning
from marlkit_policies.qmix import MixedValuePolicy


@dataclass(frozen=True, kw_only=True)
class CQLConfig(OfflineValueConfig):
    conservatism: NonNegative = option(2.0, "Weight of the penalty on unrecorded actions")


class ConservativePolicy(MixedValuePolicy):
    Config = OfflineNetworkConfig


class CQL(QLearning):
    Policy = ConservativePolicy
    Config = CQLConfig
    config: CQLConfig

    def loss(self, batch: Batch) -> Tensor:
        scores = self.values.scores(batch.observation)
        best = self.best_values(batch, scores, batch.observation.mask)
        # Each agent's log Σ exp Q − Q(recorded action) is a cross-entropy, with Q for logits.
        penalty = imitation_loss(scores, batch)
        return self.td_loss(batch, scores, best) + self.config.conservatism * penalty
