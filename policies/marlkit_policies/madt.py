"""MADT (Meng et al., 2021): a causal transformer, pre-trained on a dataset, fine-tuned by PPO."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

import torch
from torch import Tensor

from marlkit import (
    Algorithm,
    Batch,
    Net,
    NetworkConfig,
    OfflineConfig,
    lambda_returns,
    masked_mean,
    option,
)
from marlkit_policies.bc import imitation_loss
from marlkit_policies.mappo import MAPPO, ActorCritic, PPOConfig

PAPER = {
    **{"width": 32, "layers": 2, "heads": 2, "context": 1, "position": "learned"},
    **{"previous_action": False, "padding": "end", "batch_steps": 128},
    **{"clip": 0.2, "entropy": 0.01, "gamma": 0.99, "gae_lambda": 0.95, "epochs": 10},
}
"""The settings of the paper's released code."""


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(NetworkConfig):
    net: Net = "transformer"
    previous_action: bool = False


@dataclass(frozen=True, kw_only=True)
class OnlineMADTConfig(PPOConfig):
    method: Literal["ppo", "reinforce", "supervised"] = option(
        "ppo", "ppo; or, as the paper's ablations, reinforce or supervised"
    )


class DecisionTransformer(ActorCritic):
    Config = TransformerConfig


def supervised_loss(policy: ActorCritic, batch: Batch, gamma: float) -> Tensor:
    """Imitate the recorded actions, and fit the critic to the recorded returns."""
    values = policy.values(batch)
    # λ = 1 gives discounted returns, which lean on the critic only past a time-out.
    returns = lambda_returns(batch, values, gamma, lam=1.0)
    policy.critic.returns.update(returns, batch.played)
    error = masked_mean(policy.critic.squared_error(values, returns), batch.played)
    return imitation_loss(policy.scores(batch.observation), batch) + 0.5 * error


class MADTPretraining(Algorithm):
    Policy = DecisionTransformer
    Config = OfflineConfig
    policy: DecisionTransformer

    def loss(self, batch: Batch) -> Tensor:
        return supervised_loss(self.policy, batch, self.config.gamma)


class MADT(MAPPO):
    Policy = DecisionTransformer
    Config = OnlineMADTConfig
    Pretraining = MADTPretraining
    finetune_options = MappingProxyType({**MAPPO.finetune_options, "steps": 200_000})
    presets = MappingProxyType({"paper": PAPER})
    config: OnlineMADTConfig

    def prepare(self, batch: Batch) -> Batch:
        if self.config.method == "supervised":
            return self.policy.in_hindsight(batch)
        if self.config.method == "reinforce":
            returns = lambda_returns(batch, torch.zeros_like(batch.rewards), self.config.gamma, 1.0)
            return self.with_advantages(batch, returns, returns)
        return super().prepare(batch)

    def loss(self, batch: Batch) -> Tensor:
        if self.config.method == "supervised":
            return supervised_loss(self.policy, batch, self.config.gamma)
        if self.config.method == "reinforce":
            return self.actor_loss(batch, clip=torch.inf)
        return super().loss(batch)
