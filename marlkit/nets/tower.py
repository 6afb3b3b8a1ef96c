"""A whole network: a linear embedding, a body, and a linear head."""

import torch
from torch import Tensor, nn

from marlkit.core.policy import Memory
from marlkit.core.spec import Part
from marlkit.nets.bodies import MLP, Body
from marlkit.nets.compiled import suits_compiled_loops
from marlkit.nets.config import NetworkConfig
from marlkit.nets.dense import Dense, dense
from marlkit.nets.gru import GRU
from marlkit.nets.images import ImageEncoder, is_image
from marlkit.nets.scaling import InputScaler, pad_to
from marlkit.nets.transformer import Transformer

BODIES: dict[str, type[Body]] = {"mlp": MLP, "gru": GRU, "transformer": Transformer}


class Tower(nn.Module):
    def __init__(
        self,
        features: int,
        labels: int,
        outputs: int,
        config: NetworkConfig,
        parts: tuple[Part, ...] = (),
    ) -> None:
        """The features begin with `parts`, where those are known."""
        super().__init__()
        has_images = config.cnn and any(map(is_image, parts))
        self.images = ImageEncoder(parts, features) if has_images else None
        inputs = features if self.images is None else self.images.outputs
        self.embed = nn.Linear(inputs + labels, config.width)
        self.body = BODIES[config.net](config)
        self.head = Dense(config.width, outputs)
        nn.init.orthogonal_(self.embed.weight, self.body.input_gain)
        # Scores near zero: a new actor tries every action, and a new critic is unbiased.
        nn.init.orthogonal_(self.head.weight, 0.01)
        nn.init.zeros_(self.head.bias)

    def forward(
        self,
        features: Tensor,
        scaler: InputScaler,
        labels: Tensor | None,
        step: Tensor,
        memory: Memory,
    ) -> tuple[Tensor, Memory]:
        """From `features [B,T,N,F]`, `labels [B or 1,T,N,L]`, `step [B,T]` to `[B,T,N,outputs]`."""
        hidden, memory = self.body(self._embedded(features, scaler, labels), step, memory)
        return self.head(hidden), memory

    def from_start(
        self,
        features: Tensor,
        scaler: InputScaler,
        labels: Tensor | None,
        step: Tensor,
        needed: Tensor,
    ) -> Tensor:
        """`forward` without a memory before or after. Only what is `needed [B,T,N]` is right."""
        # On a GPU, finding what is needed would take a copy to the host.
        can_pack = suits_compiled_loops(self.embed.weight) and needed.any()
        packing = self.body.packing(needed.numpy()) if can_pack else None
        if packing is None:
            memory = self.body.initial_memory(len(needed), needed.shape[2])
            return self.forward(features, scaler, labels, step, memory)[0]
        labels = None if labels is None else packing.pack(labels)
        embedded = self._embedded(packing.pack(features), scaler, labels)
        return packing.unpack(self.head(self.body.packed(embedded, step, packing)))

    @torch.no_grad()
    def ignore_inputs_but(self, used: Tensor) -> None:
        """Zero the weights of the features and labels that are not `used`."""
        if self.images is None:
            self.embed.weight *= pad_to(used, self.embed.in_features)

    def _embedded(self, features: Tensor, scaler: InputScaler, labels: Tensor | None) -> Tensor:
        """Embeds the padded and scaled features joined with the labels, without building that.

        Under smoothing, each pass over the rows costs as much as half a layer.
        """
        if self.images is None:
            weight, label_weight = self.embed.weight.tensor_split([scaler.width], 1)
            offset = torch.addmv(self.embed.bias, weight, scaler.shift)
            weight = (weight * scaler.scale)[:, : features.shape[-1]]
        else:
            weight, label_weight = self.embed.weight.tensor_split([self.images.outputs], 1)
            features, offset = self.images(features, scaler), self.embed.bias
        if labels is None:
            return dense(features, weight, offset, relu=self.body.rectified)
        if labels.shape[:-1] == features.shape[:-1]:
            joined = torch.cat([features, labels], -1), torch.cat([weight, label_weight], 1)
            return dense(*joined, offset, relu=self.body.rectified)
        embedded = dense(features, weight, None).add_(dense(labels, label_weight, offset))
        return embedded.relu_() if self.body.rectified else embedded
