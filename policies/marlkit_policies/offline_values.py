"""What BCQ, CQL and ICQ share: QMIX's values, learned from a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from marlkit import Batch, Count, Fraction, Net, NetworkPolicy, OfflineConfig, TeamSpec
from marlkit_policies.q_learning import TargetConfig
from marlkit_policies.qmix import MixedNetworkConfig, MixedValuePolicy


@dataclass(frozen=True, kw_only=True)
class OfflineNetworkConfig(MixedNetworkConfig):
    net: Net = "mlp"


@dataclass(frozen=True, kw_only=True)
class OfflineValueConfig(TargetConfig, OfflineConfig):
    updates: Count = 2000
    # Longer returns would be those of the recorded behaviour, and not of the best.
    td_lambda: Fraction = 0.0


class ActorWithValues(NetworkPolicy):
    """Its own network gives logits, and a second one gives action values."""

    Config: ClassVar[type[OfflineNetworkConfig]] = OfflineNetworkConfig
    config: OfflineNetworkConfig

    def __init__(self, spec: TeamSpec, config: OfflineNetworkConfig | None = None) -> None:
        super().__init__(spec, config)
        self.values = MixedValuePolicy(spec, self.config)
        self.values.return_to_go = self.return_to_go

    def leave_room(self, tasks: Sequence[TeamSpec]) -> None:
        super().leave_room(tasks)
        self.values.leave_room(tasks)

    def observe(self, batch: Batch) -> None:
        super().observe(batch)
        self.values.observe(batch)
