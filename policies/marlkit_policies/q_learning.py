"""What the value learners share: double Q-learning on TD(λ) targets, with a target network."""

from copy import deepcopy
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor

from marlkit import (
    Algorithm,
    Batch,
    Fraction,
    LearningConfig,
    Mixer,
    Net,
    NetworkConfig,
    NetworkPolicy,
    RunningMoments,
    TeamSpec,
    computed_where,
    greedy_actions,
    lambda_returns,
    masked_mean,
    option,
    take,
)


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig(NetworkConfig):
    # Without memory, an agent's value cannot depend on what its teammates have done by now.
    net: Net = "gru"


@dataclass(frozen=True, kw_only=True)
class TargetConfig(LearningConfig):
    gamma: Fraction = 0.97
    td_lambda: Fraction = option(0.5, "λ of the TD(λ) targets")
    target_rate: Fraction = option(0.1, "How far the target network follows at each update")


class ValuePolicy(NetworkPolicy):
    """Scores are each agent's action values, in units of `reward_unit`."""

    Config: ClassVar[type[RecurrentConfig]] = RecurrentConfig
    value_reads_state = False

    def __init__(self, spec: TeamSpec, config: NetworkConfig | None = None) -> None:
        super().__init__(spec, config)
        self.mixer = Mixer()
        self.rewards = RunningMoments()

    def observe(self, batch: Batch) -> None:
        super().observe(batch)
        self.mixer.observe(self.aligned_states(batch.states[batch.played]))
        self.rewards.update(batch.rewards[batch.played])

    @property
    def reward_unit(self) -> Tensor:
        """The rewards' root mean square, so that one learning rate suits any scale."""
        unit = (self.rewards.variance + self.rewards.mean**2).sqrt()
        return torch.where(unit > 0, unit, 1.0)

    def joint_value(self, scores: Tensor, actions: Tensor, states: Tensor) -> Tensor:
        """The team's value `[B,T]` of `actions [B,T,N]`. Absent agents add nothing."""
        return self.mix(take(scores, actions), states) * self.reward_unit

    def mix(self, values: Tensor, states: Tensor) -> Tensor:
        mixed: Tensor = self.mixer(values, self.aligned_states(states))
        return mixed


class QLearning(Algorithm):
    config: TargetConfig

    def __init__(self, policy: NetworkPolicy, config: TargetConfig) -> None:
        super().__init__(policy, config)
        self.target = deepcopy(self.values).requires_grad_(False)

    @property
    def values(self) -> ValuePolicy:
        """The network that learns action values: the policy, or else its `values`."""
        return cast(ValuePolicy, getattr(self.policy, "values", self.policy))

    def loss(self, batch: Batch) -> Tensor:
        scores = self.values.scores(batch.observation)
        return self.td_loss(batch, scores, self.best_values(batch, scores, batch.observation.mask))

    @torch.no_grad()
    def best_values(self, batch: Batch, scores: Tensor, allowed: Tensor) -> Tensor:
        """`[B,T]`. The learning network chooses, and the target network values the choice."""
        choice = self.target.scores(batch.observation), greedy_actions(scores, allowed)
        return computed_where(batch.valued, self.target.joint_value, *choice, batch.states)

    def td_loss(self, batch: Batch, scores: Tensor, state_values: Tensor) -> Tensor:
        """Of `scores [B,T,N,A]`, against returns that bootstrap from `state_values [B,T]`."""
        # Where nobody acts there is no value to trust, so the target looks past that step.
        someone_acts = batch.observation.present.any(-1)
        lam = torch.where(someone_acts, self.config.td_lambda, 1.0)
        targets = lambda_returns(batch, state_values, self.config.gamma, lam)
        taken = scores, batch.actions, batch.states
        errors = computed_where(batch.played, self.values.joint_value, *taken) - targets
        return masked_mean((errors / self.values.reward_unit).square(), batch.played & someone_acts)

    @torch.no_grad()
    def after_update(self) -> None:
        for target, learned in zip(self.target.parameters(), self.values.parameters(), strict=True):
            target.lerp_(learned, self.config.target_rate)
        for statistic, latest in zip(self.target.buffers(), self.values.buffers(), strict=True):
            statistic.copy_(latest)
