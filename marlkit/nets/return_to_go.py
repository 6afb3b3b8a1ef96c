"""The decision transformer's token: what remains to be earned of a target return."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from marlkit.core.observation import Observation


class ReturnToGo(nn.Module):
    """The target is the best return in the training data, until `aim_at` changes it."""

    target: Tensor
    unit: Tensor
    """The largest size of a return in the training data; 0 before there is any."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("target", torch.zeros(()))
        self.register_buffer("unit", torch.zeros(()))

    def aim_at(self, target: float) -> None:
        self.target.fill_(target)

    def observe(self, observation: Observation) -> None:
        returns = observation.previous_reward.sum(1)
        self.target = returns.max().maximum(self.target) if self.unit else returns.max()
        self.unit = returns.abs().max().maximum(self.unit)

    def in_hindsight(self, observation: Observation) -> Observation:
        """Each episode starts with the rest of the target earned, so its token is what it earns."""
        rewards = observation.previous_reward.clone()
        rewards[:, 0] += self.target - rewards.sum(1)
        return replace(observation, previous_reward=rewards)

    def forward(self, observation: Observation, earned: Tensor | None) -> Tensor:
        """`[B,T,N or 1,1]`, given what was `earned [B,N]` before these steps."""
        left = self.target - observation.previous_reward.cumsum(1)[..., None]
        if earned is not None:
            left = left - earned[:, None]
        return (left / self.unit.where(self.unit > 0, 1))[..., None]
