"""QMIX (Rashid et al., 2018): VDN with a monotonic mixer in place of the sum."""

from dataclasses import dataclass

from marlkit import Count, MonotonicMixer, TeamSpec, option
from marlkit_policies.q_learning import RecurrentConfig, ValuePolicy
from marlkit_policies.vdn import VDN


@dataclass(frozen=True, kw_only=True)
class MixedNetworkConfig(RecurrentConfig):
    mixer_width: Count = option(32, "Units in the mixer and its hypernetworks")


class MixedValuePolicy(ValuePolicy):
    Config = MixedNetworkConfig
    config: MixedNetworkConfig
    value_reads_state = True

    def __init__(self, spec: TeamSpec, config: MixedNetworkConfig | None = None) -> None:
        super().__init__(spec, config)
        self.mixer = MonotonicMixer(spec.size, spec.state_size, self.config.mixer_width)


class QMIX(VDN):
    Policy = MixedValuePolicy
