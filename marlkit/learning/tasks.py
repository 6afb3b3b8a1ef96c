"""Several tasks for one model: its sizes, and rewards that are brought to one range."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from marlkit.core.episodes import Episodes
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Positive, option
from marlkit.core.policy import Policy
from marlkit.core.spec import TeamSpec


@dataclass(frozen=True, kw_only=True)
class PaddingConfig:
    padding: Literal["blocks", "end"] = option(
        "blocks", "blocks: features are aligned, if every task declares blocks; end: they are not"
    )


@dataclass(frozen=True, kw_only=True)
class RewardConfig:
    reward_scales: list[Positive] | None = option(
        None, "A factor for each task's rewards; by default, those that equalise their ranges"
    )


def task_key(name: str | None, spec: TeamSpec) -> str:
    """Tells a task from others, in datasets and environments alike."""
    sizes = spec.names, spec.features, spec.actions, spec.state_size
    return name or f"unnamed-{zlib.crc32(repr(sizes).encode()):08x}"


class RewardScales:
    """A factor for each task, which makes the size of its largest return that of the others'.

    The policy keeps the factors, so that its critic is still right in fine-tuning.
    """

    def __init__(self, policy: Policy, keys: Sequence[str], given: Sequence[float] | None) -> None:
        if given is not None and len(given) != len(keys):
            raise MarlkitError(f"reward_scales has {len(given)} numbers for {len(keys)} tasks.")
        self._policy, self._keys = policy, keys
        self.factors: list[float | None] = list(given or map(policy.reward_scales.get, keys))
        """None until the task has shown a return."""

    def __getitem__(self, task: int) -> float:
        return self.factors[task] or 1.0

    def measure(self, samples: Sequence[Episodes], *, exactly: bool) -> None:
        """Settle the factors that `samples`, one a key, allow: exactly, or to a power of 10."""
        largest = dict.fromkeys(self._keys, 0.0)
        for key, sample in zip(self._keys, samples, strict=True):
            largest[key] = float(np.abs(sample.returns).max(initial=largest[key]))
        pairs = list(zip(map(largest.__getitem__, self._keys), self.factors, strict=True))
        settled = [size * factor for size, factor in pairs if factor]
        common = next(filter(None, [*settled, *largest.values()]), 0)
        ratios = [common / size if size else None for size, _ in pairs]
        if not exactly:
            ratios = [ratio and 10.0 ** round(math.log10(ratio)) for ratio in ratios]
        self.factors = [factor or ratio for factor, ratio in zip(self.factors, ratios, strict=True)]
        known = {
            key: factor for key, factor in zip(self._keys, self.factors, strict=True) if factor
        }
        self._policy.reward_scales = self._policy.reward_scales | known
