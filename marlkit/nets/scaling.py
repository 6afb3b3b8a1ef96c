"""Running statistics, and inputs padded and scaled by them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_GAIN = 5.0


def pad_to(values: Tensor, width: int) -> Tensor:
    """Zeros at the end of the last axis."""
    missing = width - values.shape[-1]
    return functional.pad(values, (0, missing)) if missing else values


class RunningMoments(nn.Module):
    """The mean and variance of all samples so far."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def update(self, samples: Tensor, where: Tensor | None = None) -> None:
        """Take in `samples [count,*shape]`, by Chan's formula for merging variances.

        For a single number, `where` may pick the samples. On a GPU, indexing would stall an update.
        """
        count = self.count.new_tensor(len(samples)) if where is None else where.sum()

        def average(values: Tensor) -> Tensor:
            total = values.sum(0) if where is None else values.where(where, 0).sum()
            return total / count.clamp(min=1)

        mean = average(samples)
        variance = average((samples - mean).square_())
        self.count += count
        share, shift = count / self.count.clamp(min=1), mean - self.mean
        self.mean += share * shift
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift**2)


class InputScaler(RunningMoments):
    """Pads and standardises features, but magnifies none by more than MAX_GAIN.

    Noise and attacks are magnified too, and would be without limit on a feature that was
    constant in training.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.width = width
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("shift", torch.zeros(width))

    def update(self, samples: Tensor, where: Tensor | None = None) -> None:
        super().update(pad_to(samples if where is None else samples[where], self.width))
        self.scale = self.variance.clamp(min=MAX_GAIN**-2).rsqrt()
        self.shift = -self.mean * self.scale

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift, pad_to(features, self.width), self.scale)
