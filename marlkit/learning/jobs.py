"""A request to learn, made into a policy, a source of batches and a run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from marlkit.core.algorithm import Algorithm, OnPolicyConfig, ReplayConfig
from marlkit.core.devices import find_device
from marlkit.core.env import TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.options import configure
from marlkit.core.policy import Policy
from marlkit.core.policy_file import weight_shapes
from marlkit.core.spec import TeamSpec
from marlkit.learning.journal import JournalConfig
from marlkit.learning.loop import Audience, Callback, learn
from marlkit.learning.metrics import check_tensorboard
from marlkit.learning.online import OnlineSource, OnPolicySource, ReplaySource
from marlkit.learning.options import DeviceConfig
from marlkit.learning.run_folder import Folder, run_folder
from marlkit.learning.settings import Settings
from marlkit.learning.sources import Source
from marlkit.learning.tasks import RewardConfig, RewardScales

TITLES = {"train": "Training", "pretrain": "Pre-training", "finetune": "Fine-tuning"}


@dataclass(frozen=True)
class Request:
    """The arguments that `train`, `pretrain` and `finetune` share."""

    out: Folder
    overwrite: bool
    resume: bool
    progress: bool
    callback: Callback | None
    start: Policy | None = None
    """The policy that is fine-tuned."""

    def run(self, source: Source[Any], settings: Settings, options: Mapping[str, Any]) -> Policy:
        """`settings` gain the options that the source resolved."""
        journal, policy = configure(JournalConfig, options), source.algorithm.policy
        if self.callback is not None and not callable(self.callback):
            raise MarlkitError("`callback` must be a function of the metrics and the policy.")
        if journal.tensorboard:
            if self.out is None:
                raise MarlkitError("TensorBoard's files go into the run's folder: pass out=.")
            check_tensorboard()
        device = configure(DeviceConfig, options).device
        source.algorithm.to(find_device(device) if device else policy.input_device)
        configs = (policy.config, source.config, configure(RewardConfig, options))
        resolved = {name: value for config in configs for name, value in asdict(config).items()}
        settings = replace(settings, options=resolved | settings.options)
        audience = Audience(TITLES[settings.job], self.progress, self.callback, journal)
        with run_folder(self.out, settings, self.overwrite, self.resume, self.start) as folder:
            return learn(source, audience, folder)


def new_policy(kind: type[Algorithm], spec: TeamSpec, options: Mapping[str, Any]) -> Policy:
    config = configure(kind.Policy.Config, options)
    weight_shapes(kind.Policy, spec, config)
    return kind.Policy(spec, config)


def online_source(
    kind: type[Algorithm],
    policy: Policy,
    envs: Sequence[TeamEnv],
    keys: Sequence[str],
    options: Mapping[str, Any],
    seed: int,
) -> OnlineSource[Any]:
    config = configure(kind.Config, options)
    scales = RewardScales(policy, keys, configure(RewardConfig, options).reward_scales)
    if isinstance(config, OnPolicyConfig):
        return OnPolicySource(kind(policy, config), config, scales, seed, envs)
    if isinstance(config, ReplayConfig):
        return ReplaySource(kind(policy, config), config, scales, seed, envs)
    raise MarlkitError(
        f"{kind.__name__}.Config must extend OnPolicyConfig, ReplayConfig or OfflineConfig."
    )


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seed torch for the body, and leave the caller's own stream as it was."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield
