"""The hidden layers of a network, and their feed-forward kind."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from marlkit.core.policy import Memory
from marlkit.nets.config import NetworkConfig
from marlkit.nets.dense import Dense
from marlkit.nets.packing import Packing

RELU_GAIN = 2**0.5


class Body(nn.Module):
    """Runs each of N agents' sequences on its own."""

    window: int | None
    input_gain = RELU_GAIN
    rectified = True
    """Whether its input has been through a ReLU."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config

    def initial_memory(self, episodes: int, agents: int) -> Memory:
        return ()

    def forward(self, embedded: Tensor, step: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        """From `embedded [B,T,N,width]` and `step [B,T]` to that shape."""
        raise NotImplementedError

    if TYPE_CHECKING:
        __call__ = forward

    def packing(self, needed: NDArray[np.bool_]) -> Packing | None:
        """For `packed` to give what is `needed [B,T,N]`; None if `forward` is as fast."""
        raise NotImplementedError

    def packed(self, embedded: Tensor, step: Tensor, packing: Packing) -> Tensor:
        """`forward` on packed tokens `[M,width]`, for sequences from their start."""
        raise NotImplementedError


class ReluLayers(nn.ModuleList):
    """The rest of `count` layers, of which the embedding is the first."""

    def __init__(self, width: int, count: int) -> None:
        linears = [Dense(width, width) for _ in range(count - 1)]
        for linear in linears:
            nn.init.orthogonal_(linear.weight, RELU_GAIN)
        super().__init__(linears)

    def forward(self, hidden: Tensor) -> Tensor:
        for linear in self:
            hidden = linear(hidden, relu=True)
        return hidden


class MLP(Body):
    window = 1

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.layers = ReluLayers(config.width, config.layers)

    def forward(self, embedded: Tensor, step: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        return self.layers(embedded), ()

    def packing(self, needed: NDArray[np.bool_]) -> Packing | None:
        return Packing.alone(needed)

    def packed(self, embedded: Tensor, step: Tensor, packing: Packing) -> Tensor:
        return self.forward(embedded, step, ())[0]
