"""A small convolutional network for each image in an observation."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from marlkit.core.spec import Part
from marlkit.nets.bodies import RELU_GAIN
from marlkit.nets.scaling import MAX_GAIN, InputScaler, pad_to

LEAST_SIDE = {3: 5, 2: 16}
"""By the number of axes. A smaller matrix is more likely a table, with a row for each unit."""
LAST_SIDE = 8
"""An image is halved until it is no larger."""
CHANNELS = (16, 32)


def is_image(part: Part) -> bool:
    least = LEAST_SIDE.get(len(part.shape))
    return least is not None and not part.categories and sorted(part.shape)[-2] >= least


class Convolutions(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape if len(shape) == 3 else (*shape, 1)
        self.channels_last = self.shape[-1] <= self.shape[0]
        channels, height, width = self._channels_first(torch.empty(self.shape, device="meta")).shape
        self.layers = nn.Sequential()
        while not self.layers or max(height, width) > LAST_SIDE:
            side = max(height, width)
            # Large images start with patches, since most of the work is in the first layer.
            kernel, stride = (4, 4) if side > 8 * LAST_SIDE else (3, 1 + (side > LAST_SIDE))
            layer = nn.Conv2d(channels, CHANNELS[bool(self.layers)], kernel, stride, kernel // 2)
            nn.init.orthogonal_(layer.weight, RELU_GAIN)
            self.layers.extend([layer, nn.ReLU(inplace=True)])
            channels = layer.out_channels
            height, width = ((n - kernel % 2) // stride + 1 for n in (height, width))
        self.outputs = channels * height * width

    def forward(self, pixels: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """From `[rows,P]` and each entry's moments `[P]` to `[rows,outputs]`."""
        pixels, mean, variance = (
            self._channels_first(each.unflatten(-1, self.shape))
            for each in (pixels, mean, variance)
        )
        # By channel, since a filter is shared by all places.
        centre = mean.mean((1, 2), keepdim=True)
        spread = (variance + (mean - centre).square()).mean((1, 2), keepdim=True)
        scaled = (pixels - centre).mul_(spread.clamp(min=MAX_GAIN**-2).rsqrt())
        encoded: Tensor = self.layers(scaled)
        return encoded.flatten(1)

    def _channels_first(self, image: Tensor) -> Tensor:
        return image.movedim(-1, -3) if self.channels_last else image


class ImageEncoder(nn.Module):
    """Standardises `width` features that begin with `parts`, and encodes the images among them."""

    def __init__(self, parts: tuple[Part, ...], width: int) -> None:
        super().__init__()
        stops = list(accumulate(part.features for part in parts))
        images = [(part, stop) for part, stop in zip(parts, stops, strict=True) if is_image(part)]
        self.networks = nn.ModuleList(Convolutions(part.shape) for part, _ in images)
        self._images = [slice(stop - part.features, stop) for part, stop in images]
        edges = [0, *(edge for image in self._images for edge in (image.start, image.stop)), width]
        self._others = list(map(slice, edges[::2], edges[1::2]))
        self.outputs = sum(other.stop - other.start for other in self._others) + sum(
            network.outputs for network in self.networks.modules() if type(network) is Convolutions
        )

    def forward(self, features: Tensor, scaler: InputScaler) -> Tensor:
        rows = pad_to(features, scaler.width).flatten(0, -2)
        others = [rows[:, at] * scaler.scale[at] + scaler.shift[at] for at in self._others]
        images = [
            network(rows[:, at], scaler.mean[at], scaler.variance[at])
            for network, at in zip(self.networks, self._images, strict=True)
        ]
        return torch.cat(others + images, 1).view(*features.shape[:-1], -1)
