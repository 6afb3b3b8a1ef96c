"""Mixers join the agents' values `[B,T,N]` into the team's `[B,T]`, given states `[B,T,S]`."""

from torch import Tensor, nn
from torch.nn import functional

from marlkit.nets.dense import Dense
from marlkit.nets.scaling import InputScaler, pad_to


class Mixer(nn.Module):
    """The sum, as in VDN. Other mixers extend it."""

    def observe(self, states: Tensor) -> None:
        """Update any running statistics from `states [count,S]`."""

    def forward(self, values: Tensor, states: Tensor) -> Tensor:
        return values.sum(-1)


class MonotonicMixer(Mixer):
    """QMIX (Rashid et al., 2018): a network whose weights are non-negative and set by the state."""

    def __init__(self, agents: int, state_size: int, width: int) -> None:
        super().__init__()
        self.agents, self.scaler = agents, InputScaler(state_size)

        def hypernetwork(outputs: int) -> nn.Module:
            return nn.Sequential(Dense(state_size, width), nn.ReLU(), Dense(width, outputs))

        self.hidden_weights = hypernetwork(agents * width)
        self.hidden_bias = Dense(state_size, width)
        self.output_weights = hypernetwork(width)
        self.output_bias = hypernetwork(1)

    def observe(self, states: Tensor) -> None:
        self.scaler.update(states)

    def forward(self, values: Tensor, states: Tensor) -> Tensor:
        states = self.scaler(states)
        weights = self.hidden_weights(states).abs().unflatten(-1, (self.agents, -1))
        mixed = (pad_to(values, self.agents)[..., None] * weights).sum(-2)
        hidden = functional.elu(mixed + self.hidden_bias(states))
        team: Tensor = (hidden * self.output_weights(states).abs()).sum(-1)
        bias: Tensor = self.output_bias(states)[..., 0]
        return team + bias
