"""A central critic."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from marlkit.nets.config import NetworkConfig
from marlkit.nets.scaling import InputScaler, RunningMoments
from marlkit.nets.tower import Tower


class Critic(nn.Module):
    """The team's value from the global state, learned in units of the returns' spread."""

    def __init__(self, state_size: int, config: NetworkConfig) -> None:
        super().__init__()
        self.scaler = InputScaler(state_size)
        # No clock: a time-out bootstraps from a step number that is never trained on.
        self.tower = Tower(state_size, 0, 1, replace(config, position="none"))
        self.returns = RunningMoments()

    @property
    def spread(self) -> Tensor:
        return (self.returns.variance + 1e-4 * self.returns.mean**2).sqrt().clamp(min=1e-6)

    def forward(self, states: Tensor, step: Tensor, needed: Tensor | None = None) -> Tensor:
        """From the `states [B,T,S]` of whole episodes to values `[B,T]`, right where `needed`."""
        needed = torch.ones_like(step, dtype=torch.bool) if needed is None else needed
        normalised = self.tower.from_start(
            states[:, :, None], self.scaler, None, step, needed[:, :, None]
        )
        return normalised[:, :, 0, 0] * self.spread + self.returns.mean

    def squared_error(self, values: Tensor, returns: Tensor) -> Tensor:
        return ((values - returns) / self.spread).square()
