"""MAPPO (Yu et al., 2022): PPO for each agent, with advantages from one central critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

import torch
from torch import Tensor

from marlkit import (
    Algorithm,
    Batch,
    Count,
    Critic,
    Fraction,
    NetworkConfig,
    NetworkPolicy,
    NonNegative,
    OnPolicyConfig,
    Positive,
    TeamSpec,
    lambda_returns,
    legal_log_softmax,
    masked_mean,
    option,
    take,
)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnPolicyConfig):
    round_steps: Count = 4096
    gae_lambda: Fraction = option(0.95, "λ of the advantage estimates")
    clip: Positive = option(0.2, "How far from 1 a probability ratio still earns gradient")
    entropy: NonNegative = option(
        0.04, "Weight of the entropy bonus, which falls to 0 over the run"
    )


class ActorCritic(NetworkPolicy):
    stochastic = True

    def __init__(self, spec: TeamSpec, config: NetworkConfig | None = None) -> None:
        super().__init__(spec, config)
        self.critic = Critic(spec.state_size, self.config)

    def observe(self, batch: Batch) -> None:
        super().observe(batch)
        self.critic.scaler.update(self.aligned_states(batch.states[batch.played]))

    def leave_room(self, tasks: Sequence[TeamSpec]) -> None:
        super().leave_room(tasks)
        self.critic.tower.ignore_inputs_but(self.used_columns(tasks)[1])

    def log_probabilities(self, batch: Batch) -> Tensor:
        """[B,T,N,A]"""
        return legal_log_softmax(self.scores(batch.observation), batch.observation.mask)

    def values(self, batch: Batch) -> Tensor:
        """[B,T]"""
        states = self.aligned_states(batch.states)
        values: Tensor = self.critic(states, batch.observation.step, batch.valued)
        return values


class MAPPO(Algorithm):
    Policy: ClassVar[type[ActorCritic]] = ActorCritic
    Config: ClassVar[type[PPOConfig]] = PPOConfig
    finetune_options = MappingProxyType(
        {"steps": 100_000, "round_steps": 2048, "lr": 3e-4, "entropy": 0.005}
        # Adam's first steps are large and blind, and new statistics would shift every input.
        | {"warmup": 64, "rescale": False}
    )
    policy: ActorCritic
    config: PPOConfig

    def prepare(self, batch: Batch) -> Batch:
        values = self.policy.values(batch)
        returns = lambda_returns(batch, values, self.config.gamma, self.config.gae_lambda)
        self.policy.critic.returns.update(returns, batch.played)
        return self.with_advantages(batch, (returns - values) / self.policy.critic.spread, returns)

    def with_advantages(self, batch: Batch, advantages: Tensor, returns: Tensor) -> Batch:
        advantages = advantages - masked_mean(advantages, batch.played)
        spread = masked_mean(advantages.square(), batch.played).sqrt()
        batch = batch.with_targets(
            returns=returns,
            advantages=advantages / (spread + 1e-3),
            log_probability=take(self.policy.log_probabilities(batch), batch.actions),
        )
        return batch.single_steps() if self.policy.window == 1 else batch

    def loss(self, batch: Batch) -> Tensor:
        actor_loss, values = self.actor_loss(batch, self.config.clip), self.policy.values(batch)
        error = self.policy.critic.squared_error(values, batch.targets["returns"])
        return actor_loss + 0.5 * masked_mean(error, batch.played)

    def actor_loss(self, batch: Batch, clip: float) -> Tensor:
        log_probabilities = self.policy.log_probabilities(batch)
        ratio = (take(log_probabilities, batch.actions) - batch.targets["log_probability"]).exp()
        advantages = batch.targets["advantages"][..., None]
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
        entropy = -(log_probabilities.exp() * log_probabilities).sum(-1)
        # The bonus ends at 0, so that the greedy policy is the one that was trained.
        bonus = self.config.entropy * (1 - self.progress) * entropy
        return -masked_mean(gain + bonus, batch.acted)
