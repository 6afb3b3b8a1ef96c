"""The options of the built-in networks."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from marlkit.core.errors import MarlkitError
from marlkit.core.options import option
from marlkit.core.policy import PolicyConfig

Net = Literal["mlp", "gru", "transformer"]
Position = Literal["sinusoidal", "learned", "none"]
Width = Annotated[int, Meta(ge=2, le=8192)]
Few = Annotated[int, Meta(ge=1, le=64)]
Context = Annotated[int, Meta(ge=1, le=4096)]


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(PolicyConfig):
    net: Net = option("mlp", "mlp, gru or transformer")
    width: Width = option(64, "Units in each layer")
    layers: Few = option(2, "Hidden layers or transformer blocks; a GRU is the last layer")
    heads: Few = option(2, "Transformer: attention heads")
    context: Context = option(16, "Transformer: steps that each block attends to")
    position: Position = option("sinusoidal", "Transformer: sinusoidal, learned or none")
    shared: bool = option(True, "One actor for all agents, told which agent it is")
    previous_action: bool = option(True, "The actor reads its own previous action")
    state: bool = option(False, "The actor reads the global state")
    return_to_go: bool = option(False, "The actor reads what remains of a target return")
    cnn: bool = option(True, "Images go through convolutions", in_older_files=False)

    def __post_init__(self) -> None:
        if self.net == "transformer" and self.width % self.heads:
            raise MarlkitError(f"width={self.width} must be a multiple of heads={self.heads}.")
