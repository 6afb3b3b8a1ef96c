"""Dense layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional, grad

LARGE_PRODUCT = 1 << 22
"""In multiplications. Below it, a convolution's overhead outweighs its speed."""
LARGE_INPUT, DILATION = 20_480, 2
"""torch gives oneDNN only a larger input, and on one thread only a dilated filter. Dilating a
single pixel changes nothing."""


def dense(inputs: Tensor, weight: Tensor, bias: Tensor | None, *, relu: bool = False) -> Tensor:
    """`functional.linear`, and a ReLU if wanted.

    A large product on the CPU runs as a 1×1 convolution, in the same precision. For those torch
    uses oneDNN, which on AMD's processors is up to twice as fast as the MKL behind `linear`.
    """
    if not _is_large(inputs, weight.shape[0]):
        outputs = functional.linear(inputs, weight, bias)
        return outputs.relu() if relu else outputs
    outputs = functional.conv2d(_image(inputs), weight[:, :, None, None], bias, dilation=DILATION)
    # Before the view, because autograd copies a view that is changed in place.
    outputs = outputs.relu_() if relu else outputs
    return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


def weight_gradient(rows: Tensor, by_outputs: Tensor) -> Tensor:
    """Of `dense` on `rows [M,I]`, given the gradient of its outputs `[M,O]`."""
    shape = by_outputs.shape[1], rows.shape[1]
    if not _is_large(rows, shape[0]):
        return by_outputs.T @ rows
    images = _image(rows), (*shape, 1, 1), _image(by_outputs)
    return grad.conv2d_weight(*images, dilation=DILATION).view(shape)  # type: ignore[no-any-return]


def _is_large(inputs: Tensor, outputs: int) -> bool:
    # Fewer outputs than one vector holds cost MKL as much as a whole vector.
    is_large = inputs.numel() > max(LARGE_INPUT, LARGE_PRODUCT / max(outputs, 16))
    return is_large and inputs.is_cpu and inputs.dtype == torch.float32


def _image(inputs: Tensor) -> Tensor:
    return inputs.contiguous().view(1, -1, 1, inputs.shape[-1]).permute(0, 3, 1, 2)


class Dense(nn.Linear):
    def forward(self, input: Tensor, *, relu: bool = False) -> Tensor:
        return dense(input, self.weight, self.bias, relu=relu)
