"""The algorithm: a loss for a policy, and a config that says where its batches come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta
from torch import Tensor, nn

from marlkit.core.actions import Actions, Masks, Scores, sampled_actions
from marlkit.core.batch import Batch
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Count, Fraction, Natural, NonNegative, Positive, option
from marlkit.core.registry import ALGORITHMS, load_plugin, plugin_names

if TYPE_CHECKING:
    from marlkit.core import policy as policies


Share = Annotated[float, Meta(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class LearningConfig:
    lr: Positive = option(2e-3, "Adam's learning rate at the start")
    lr_end: Fraction = option(0.1, "Share of lr that is left at the end")
    warmup: Natural = option(0, "Updates over which the learning rate rises from 0")
    max_grad_norm: Positive = option(10.0, "Gradients are clipped to this norm")
    gamma: Fraction = option(0.99, "Discount")
    noise: NonNegative = option(0.0, "σ of Gaussian noise on the observations, for larger radii")


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(LearningConfig):
    steps: Count = option(500_000, "Team steps to play; the last episodes are played out")
    round_steps: Count = option(2048, "Team steps played between rounds of updates")
    held_noise: NonNegative = option(0.0, "σ of more noise, which stays the same for an episode")
    rescale: bool = option(True, "Keep the statistics that standardise the inputs up to date")
    evaluations: Natural = option(0, "Greedy evaluations, evenly spaced, besides one at the start")
    evaluation_episodes: Annotated[int, Meta(ge=1, le=100_000)] = option(32, "In each of them")


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(OnlineConfig):
    """Learn from each round of episodes a few times, then drop it."""

    epochs: Count = option(4, "Passes over each round")
    minibatches: Count = option(4, "Updates in each pass")


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(OnlineConfig):
    """Learn from episodes drawn from a buffer of recent rounds."""

    batch_steps: Count = option(1024, "Team steps in a batch, rounded to whole episodes")
    replay_ratio: Positive = option(8.0, "Steps learned from for each step played")
    buffer_steps: Count = option(100_000, "Team steps that the buffer holds")
    buffer_gib: Positive = option(2.0, "The buffer holds fewer steps if they pass this size")


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(LearningConfig):
    """Learn from episodes drawn from datasets."""

    updates: Count = option(1000, "Gradient steps")
    held_out: Share = option(0.0, "Share of the episodes that are kept aside, to measure a loss on")
    batch_steps: Count = option(1024, "Team steps in a batch, rounded to whole episodes")


class Algorithm(nn.Module):
    """Subclasses name a `Policy` and a `Config`, and write `loss`.

    Every parameter that needs a gradient is optimised, and `state_dict` holds all that changes.
    """

    Policy: ClassVar[type["policies.Policy"]]
    Config: ClassVar[type[LearningConfig]]
    Pretraining: ClassVar[type["Algorithm"] | None] = None
    """What `pretrain` runs, where that is not this class."""
    finetune_options: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    """Defaults that differ in `finetune`."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = MappingProxyType({})
    """By name, other defaults for the options of any phase."""

    def __init__(self, policy: "policies.Policy", config: LearningConfig) -> None:
        super().__init__()
        self.policy = policy
        self.config = config
        self.progress = 0.0
        """The share of the run that is done, for schedules."""

    def loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def prepare(self, batch: Batch) -> Batch:
        """Add targets to whole episodes, without gradients, before `loss` sees them."""
        return batch

    def explore(self, scores: Scores, masks: Masks, rng: np.random.Generator) -> Actions:
        """Choose the actions `[B,N]` to learn from."""
        return sampled_actions(scores, masks, rng)

    def after_update(self) -> None:
        """Runs after each gradient step."""


def find_algorithm(algorithm: str | type[Algorithm]) -> type[Algorithm]:
    found = load_plugin(ALGORITHMS, algorithm) if isinstance(algorithm, str) else algorithm
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise MarlkitError(
            f"An algorithm is a subclass of marlkit.Algorithm or one of the names "
            f"{', '.join(plugin_names(ALGORITHMS))}; this is a {type(found).__name__}."
        )
    return found
