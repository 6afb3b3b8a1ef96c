"""A GRU, with the equations and weights of `torch.nn.GRUCell`.

On the CPU, torch's cell spends more on its many passes over the gates than on its products. So
each step here is one product and one compiled loop, forwards and backwards.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from marlkit.core.errors import MarlkitError
from marlkit.core.policy import Memory
from marlkit.nets.bodies import Body, ReluLayers
from marlkit.nets.compiled import check_first_order, suits_compiled_loops
from marlkit.nets.config import NetworkConfig
from marlkit.nets.dense import dense, weight_gradient
from marlkit.nets.gru_gates import back_through_gates, through_gates
from marlkit.nets.packing import Packing


class GRU(Body):
    window = None

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.encoder = ReluLayers(config.width, config.layers - 1)
        self.cell = nn.GRUCell(config.width, config.width)

    def initial_memory(self, episodes: int, agents: int) -> Memory:
        return (self.cell.bias_hh.new_zeros(episodes, agents, self.config.width),)

    def forward(self, embedded: Tensor, step: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        episodes, steps, agents, width = embedded.shape
        encoded, first = self.encoder(embedded).transpose(0, 1).flatten(0, 2), memory[0]
        outputs = run_gru(self.cell, encoded, first.flatten(0, 1), [episodes * agents] * steps)
        outputs = outputs.view(steps, episodes, agents, width)
        return outputs.transpose(0, 1), (outputs[-1],)

    def packing(self, needed: NDArray[np.bool_]) -> Packing:
        return Packing.by_step(needed)

    def packed(self, embedded: Tensor, step: Tensor, packing: Packing) -> Tensor:
        sizes = np.bincount(packing.places).tolist()
        first = embedded.new_zeros(sizes[0], self.config.width)
        return run_gru(self.cell, self.encoder(embedded), first, sizes)


def run_gru(cell: nn.GRUCell, inputs: Tensor, hidden: Tensor, sizes: Sequence[int]) -> Tensor:
    """From `inputs [M,D]` and `hidden [R,D]` to the hidden state after each token `[M,D]`.

    The tokens come step by step, and at step t, the first `sizes[t]` sequences have one. On the
    CPU, filler may follow them.
    """
    if hidden.shape != (sizes[0], cell.hidden_size):
        raise MarlkitError("This memory is of another network or team. Start again with None.")
    steps = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    if not suits_compiled_loops(inputs):
        return torch.cat([hidden := cell(inputs[at], hidden[: at.stop - at.start]) for at in steps])
    gates = dense(inputs, cell.weight_ih, cell.bias_ih)
    outputs: Tensor = _Recurrence.apply(
        gates.contiguous(), hidden.contiguous(), cell.weight_hh, cell.bias_hh, steps
    )
    return outputs


class _Recurrence(torch.autograd.Function):
    """`gates [M,3D]` are the inputs' part of the gates, and `recalls` the hidden state's."""

    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, first: Tensor, weight: Tensor, bias: Tensor, steps: list[slice]
    ) -> Tensor:
        outputs = gates.new_empty(len(gates), first.shape[1])
        outputs[steps[-1].stop :] = 0
        opened, written, hidden = (each.detach().numpy() for each in (gates, outputs, first))
        # MKL is faster with a weight that is stored transposed.
        to_recalls = weight if len(steps) == 1 else weight.T.contiguous().T
        ctx.steps, ctx.recalls = steps, []
        for at in steps:
            hidden = hidden[: at.stop - at.start]
            recalls = dense(torch.from_numpy(hidden), to_recalls, bias).contiguous().numpy()
            through_gates(opened[at], recalls, hidden, written[at])
            ctx.recalls.append(recalls)
            hidden = written[at]
        ctx.save_for_backward(gates, first, outputs, weight)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order()
        *saved, weight = ctx.saved_tensors
        opened, first, outputs = (each.detach().numpy() for each in saved)
        by_gates, by_recalls, before = (np.empty_like(each) for each in (opened, opened, outputs))
        for array in (by_gates, by_recalls, before):
            array[ctx.steps[-1].stop :] = 0
        by_outputs, by_hidden = gradient.contiguous().numpy(), np.zeros_like(first)
        steps = zip(
            ctx.steps, ctx.recalls, [first, *(outputs[at] for at in ctx.steps)], strict=False
        )
        for at, recalls, hidden in reversed(list(steps)):
            carried, before[at] = by_hidden[: len(recalls)], hidden[: len(recalls)]
            seen = opened[at], recalls, before[at]
            back_through_gates(*seen, by_outputs[at], by_gates[at], by_recalls[at], carried)
            carried += dense(torch.from_numpy(by_recalls[at]), weight.T, None).numpy()
        to_gates, to_first, flat = map(torch.from_numpy, (by_gates, by_hidden, by_recalls))
        to_weight = (
            weight_gradient(torch.from_numpy(before), flat) if weight.requires_grad else None
        )
        return to_gates, to_first, to_weight, flat.sum(0), None
