"""A causal transformer whose blocks each attend to the last `context` steps.

The memory is each block's latest keys and values, so acting step by step computes exactly
what training on whole episodes does.
"""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from marlkit.core.policy import Memory
from marlkit.nets.attention import Attention, CachedAttention, attend
from marlkit.nets.bodies import Body
from marlkit.nets.config import NetworkConfig
from marlkit.nets.dense import Dense
from marlkit.nets.packing import Packing

LEARNED_POSITIONS = 1024
"""Later steps share the last learned position."""
STEPS_AT_ONCE = 128
"""Longer episodes go through in pieces, which keeps their cost linear."""


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query = Dense(width, width)
        self.key_value = Dense(width, 2 * width)
        self.attention_out = Dense(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.expand = Dense(width, 2 * width)
        self.contract = Dense(2 * width, width)

    def forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        """`tokens [R,T,D]`"""
        normed = self.attention_norm(tokens)
        attended = attention(self.query(normed), self.key_value(normed))
        tokens = tokens + self.attention_out(attended)
        expanded = self.expand(self.feed_forward_norm(tokens), relu=True)
        return tokens + self.contract(expanded)  # type: ignore[no-any-return]


class Transformer(Body):
    # Large enough for the observation to outweigh the position.
    input_gain = 4.0
    rectified = False

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        # Each block reaches back through the one below, so the whole sees more than `context`.
        self.window = config.layers * (config.context - 1) + 1
        if config.position == "learned":
            self.positions = nn.Parameter(torch.zeros(LEARNED_POSITIONS, config.width))
        self.blocks = nn.ModuleList(TransformerBlock(config.width) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)

    def initial_memory(self, episodes: int, agents: int) -> Memory:
        """How many cached steps are real, then each block's cache, latest last."""
        zero, config = self.norm.bias.new_zeros(()), self.config
        cache = zero.expand(episodes, agents, config.context - 1, 2 * config.width)
        return zero.new_zeros(episodes, agents, dtype=torch.int64), *[cache] * len(self.blocks)

    def forward(self, embedded: Tensor, step: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        (episodes, _, agents, _), config = embedded.shape, self.config
        tokens = embedded.transpose(1, 2)
        if config.position != "none":
            tokens = tokens + self._position(step)[:, None]
        cached, *caches = (tensor.flatten(0, 1) for tensor in memory)
        attentions, outputs = [CachedAttention(cache, config.heads) for cache in caches], []
        for piece in tokens.flatten(0, 1).split(STEPS_AT_ONCE, 1):
            later = torch.arange(piece.shape[1] + 1, device=piece.device)
            reach = (cached[:, None] + later).clamp(0, config.context - 1)
            for block, attention in zip(self.blocks, attentions, strict=True):
                piece = block(piece, partial(attention, reach=reach[:, :-1]))
            cached = reach[:, -1]
            outputs.append(self.norm(piece))
        caches = [attention.cache for attention in attentions]
        hidden = torch.cat(outputs, 1).unflatten(0, (episodes, agents)).transpose(1, 2)
        return hidden, tuple(each.unflatten(0, (episodes, agents)) for each in (cached, *caches))

    def packing(self, needed: NDArray[np.bool_]) -> Packing:
        return Packing.by_sequence(needed)

    def packed(self, embedded: Tensor, step: Tensor, packing: Packing) -> Tensor:
        """As one long sequence, in which no token reaches back past the start of its own."""
        if self.config.position != "none":
            table = self._position(torch.arange(int(step.max()) + 1))
            embedded = embedded + table.index_select(0, packing.pack(step[..., None]))
        places = packing.pack(torch.arange(step.shape[1])[:, None])
        reach, tokens = places.clamp(max=self.config.context - 1)[None], embedded[None]
        for block in self.blocks:
            tokens = block(tokens, partial(attend, reach=reach, heads=self.config.heads))
        return self.norm(tokens).squeeze(0)  # type: ignore[no-any-return]

    def _position(self, step: Tensor) -> Tensor:
        if self.config.position == "learned":
            return functional.embedding(step.clamp(max=LEARNED_POSITIONS - 1), self.positions)
        width = self.config.width
        angles = step[..., None] * 10_000.0 ** -(
            torch.arange(0, width, 2, device=step.device) / width
        )
        return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]
