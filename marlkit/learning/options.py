"""The options of `train`, `pretrain` and `finetune`: which there are, and their defaults."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal

from marlkit.core.algorithm import Algorithm, OfflineConfig, find_algorithm
from marlkit.core.devices import Device
from marlkit.core.errors import MarlkitError, unknown_name
from marlkit.core.options import configure, describe, option, option_names
from marlkit.core.policy import Policy, PolicyConfig
from marlkit.core.policy_file import Origin
from marlkit.core.registry import ALGORITHMS, plugin_names
from marlkit.learning.journal import JournalConfig
from marlkit.learning.network_options import find_unused_network_options
from marlkit.learning.tasks import PaddingConfig, RewardConfig

ARGUMENTS = ("seed", "out", "overwrite", "resume", "progress", "callback", "preset")
LearningJob = Literal["train", "finetune", "pretrain"]
JOB_ARGUMENTS: dict[LearningJob, tuple[str, ...]] = {
    "train": ("algorithm", "env", "room"),
    "finetune": ("policy", "env"),
    "pretrain": ("algorithm", "data", "room"),
}


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    device: Device | None = option(
        None, "cpu, cuda or auto; by default where the policy is, which for a new one is the CPU"
    )


def list_configs(kind: type[Algorithm], job: LearningJob) -> list[type[Any]]:
    """The configs whose fields are the options of `job`; none if `kind` does not support it."""
    config = (kind.Pretraining or kind).Config if job == "pretrain" else kind.Config
    if issubclass(config, OfflineConfig) != (job == "pretrain"):
        return []
    padding = [] if job == "finetune" else [PaddingConfig]
    return [config, kind.Policy.Config, *padding, RewardConfig, JournalConfig, DeviceConfig]


def check_option_names(
    options: Mapping[str, Any],
    supported: Collection[str],
    kinds: Collection[type[Algorithm]],
    context: str,
) -> None:
    """Raise on an option outside `supported`, and say where it applies if it exists elsewhere.

    Args:
        options: Those that the user provided.
        supported: The valid names.
        kinds: The algorithms that the options were provided for.
        context: What they were provided to, such as "train".
    """
    for name in options:
        if name in supported:
            continue
        owners: list[str] = [
            job for job in JOB_ARGUMENTS if any(_has_option(kind, job, name) for kind in kinds)
        ]
        if context in JOB_ARGUMENTS:
            owners += [job for job, arguments in JOB_ARGUMENTS.items() if name in arguments]
        if not owners:
            owners = _list_algorithms_with_option(name)
            context = ", ".join(Origin(kind, None).algorithm_name for kind in kinds) or context
        if owners:
            counterpart = {"steps": "updates", "updates": "steps"}.get(name, "")
            raise MarlkitError(
                f"The option {name!r} does not apply to {context}, only to {', '.join(owners)}."
                + f" Use {counterpart!r}." * (counterpart in supported)
            )
        raise unknown_name("option", name, supported)


def _has_option(kind: type[Algorithm], job: LearningJob, name: str) -> bool:
    configs = list_configs(kind, job)
    return name in option_names(*configs) or (name == "preset" and bool(configs and kind.presets))


def _list_algorithms_with_option(name: str) -> list[str]:
    owners = []
    for algorithm in plugin_names(ALGORITHMS):
        # A plugin that fails to load is not the cause of this error.
        with suppress(MarlkitError):
            if any(_has_option(find_algorithm(algorithm), job, name) for job in JOB_ARGUMENTS):
                owners.append(algorithm)
    return owners


def check_network_options(config: PolicyConfig, provided: Mapping[str, Any]) -> None:
    """Raise on a `provided` option that the network of `config` would ignore."""
    values = asdict(config)
    for name in find_unused_network_options(values):
        # Settings files list every option, with its default.
        if name in provided and values[name] != getattr(type(config), name, None):
            raise MarlkitError(
                f"The option {name!r} applies to net='transformer', and not to "
                f"net={values['net']!r}. Remove it."
            )


def with_preset(
    kind: type[Algorithm], options: Mapping[str, Any], job: LearningJob
) -> dict[str, Any]:
    """The user's options over those of their preset. It raises unless `kind` supports them all."""
    configs = list_configs(kind, job)
    if not configs and job == "pretrain":
        raise MarlkitError(f"{kind.__name__} cannot learn from a dataset. Use train.")
    if not configs:
        raise MarlkitError(
            f"{kind.__name__} learns offline, from datasets only, so it cannot {job} in an "
            "environment. Use pretrain."
        )
    check_option_names(options, [*option_names(*configs), *ARGUMENTS], [kind], job)
    name = options.get("preset")
    if name is not None and not kind.presets:
        raise MarlkitError(f"{kind.__name__} has no presets.")
    if name is not None and str(name) not in kind.presets:
        raise unknown_name("preset", str(name), kind.presets)
    return {**kind.presets.get(str(name), {}), **options}


def check_same_network(policy: Policy, options: Mapping[str, Any]) -> None:
    shape = asdict(policy.config)
    for name, value in asdict(configure(type(policy.config), shape | dict(options))).items():
        if value != shape[name]:
            raise MarlkitError(f"Fine-tuning keeps the network, which has {name}={shape[name]!r}.")


def describe_options(algorithm: str) -> dict[str, dict[str, dict[str, Any]]]:
    """The default and meaning of each option, under what it is an option of."""
    kind = find_algorithm(algorithm)
    groups = {"the network": describe(kind.Policy.Config, {}) | describe(PaddingConfig, {})}
    if not issubclass(kind.Config, OfflineConfig):
        groups["train"] = describe(kind.Config, {})
        groups["finetune"] = describe(kind.Config, kind.finetune_options)
    offline = (kind.Pretraining or kind).Config
    if issubclass(offline, OfflineConfig):
        groups["pretrain"] = describe(offline, {})
    groups["any run"] = (
        describe(RewardConfig, {}) | describe(JournalConfig, {}) | describe(DeviceConfig, {})
    )
    if kind.presets:
        meaning = f"Other defaults: {', '.join(kind.presets)}"
        groups["any run"]["preset"] = {"default": None, "meaning": meaning}
    return groups
