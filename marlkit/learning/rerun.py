"""`rerun`: a run from a settings file."""

from collections.abc import Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from marlkit.core.errors import MarlkitError
from marlkit.core.files import stamp
from marlkit.core.policy import Policy
from marlkit.data.loading import load_dataset
from marlkit.data.policies import load_policy
from marlkit.envs.name_options import check_stored_name
from marlkit.envs.opening import Copies
from marlkit.learning.checksums import (
    data_checksum,
    matches_checksum,
    read_env_label,
    weights_checksum,
)
from marlkit.learning.network_options import find_unused_network_options
from marlkit.learning.options import ARGUMENTS
from marlkit.learning.run_folder import START_FILE, list_settings_files
from marlkit.learning.settings import SETTINGS_FILE, Settings, read_settings
from marlkit.learning.training import finetune, pretrain, train


def rerun(settings: str | PathLike[str], **changes: Any) -> Policy:
    """Start the run that a settings file, or a run's folder, describes.

    `changes` are arguments of `train`, `pretrain` or `finetune`, and replace the file's. With
    `resume=True` and no `out`, the run goes on in the folder of its settings.
    """
    if not isinstance(settings, str | PathLike):
        raise MarlkitError("`settings` must be the path of a settings file, or of its folder.")
    file = settings_file(Path(settings))
    if changes.get("resume") and changes.get("out") is None:
        changes["out"] = file.parent
    if Path(settings).is_dir() and (changes.get("resume") or not file.is_file()):
        file = list_settings_files(file.parent)[0]
    stored = read_settings(file)
    if stored.job == "harden":
        raise MarlkitError(f"{file} is of a hardening. Use harden to repeat that.")
    if "preset" in changes:
        raise MarlkitError(f"{file} sets every option, so a preset would change none.")
    arguments = {**_select_options(stored, changes, file), "seed": stored.seed, **changes}
    if stored.job == "pretrain" and "env" in changes:
        raise MarlkitError(f"{file} is of a pre-training, which has no environment.")
    if stored.job != "pretrain" and "env" not in changes:
        names = _names([env.name for env in stored.envs], "env", file)
        pairs = zip(names, stored.envs, strict=True)
        arguments["env"] = [Copies(name, copies=env.copies) for name, env in pairs]
    if stored.job != "pretrain":
        _check_envs_unchanged(arguments["env"], stored, file)
    if stored.job == "finetune":
        if "policy" not in changes:
            arguments["policy"] = _load_start_policy(stored, file)
        return finetune(**arguments)
    if "room" not in changes:
        arguments["room"] = _names(stored.room, "room", file)
    arguments.setdefault("algorithm", stored.algorithm)
    if stored.job == "train":
        return train(**arguments)
    if "data" not in changes:
        sources = _known(stored.data, "data", file)
        _names([source.env for source in sources if source.env], "data", file)
        arguments["data"] = [
            load_dataset(source.path, episode_length=source.episode_length, env=source.env)
            for source in sources
        ]
        _check_unchanged(data_checksum(arguments["data"]), stored, "data", file)
    return pretrain(**arguments)


def settings_file(path: Path) -> Path:
    file = path / SETTINGS_FILE if path.is_dir() else path
    if not (file.is_file() or list_settings_files(path)):
        raise MarlkitError(f"There is no settings file at {file}.")
    return file


def _select_options(stored: Settings, changes: dict[str, Any], file: Path) -> dict[str, Any]:
    """The stored options, without those that the run resolved for a network that ignores them."""
    entries = [*stamp("settings"), *(field.name for field in fields(Settings))]
    # A file may say what is learned, but not where it is written, or what that replaces.
    for name in stored.options.keys() & {*ARGUMENTS, *entries, "env"}:
        raise MarlkitError(f"{file} has {name!r} among its options, where it does not belong.")
    unused = [] if stored.is_edited else find_unused_network_options(stored.options | changes)
    return {name: value for name, value in stored.options.items() if name not in unused}


def _load_start_policy(stored: Settings, file: Path) -> Policy:
    """Prefer the copy that an in-place run keeps, since its directory may have moved."""
    copy = file.with_name(START_FILE)
    policy = load_policy(copy) if copy.is_file() else None
    if policy is None or not matches_checksum(stored.learned_from, weights_checksum(policy)):
        policy = load_policy(_known([stored.policy], "policy", file)[0])
        _check_unchanged(weights_checksum(policy), stored, "policy", file)
    if policy.origin and policy.origin.algorithm_name != stored.algorithm:
        raise MarlkitError(
            f"{file} has algorithm={stored.algorithm!r}, but fine-tuning keeps the policy's "
            f"algorithm, {policy.origin.algorithm_name!r}."
        )
    return policy


def _check_envs_unchanged(provided: Any, stored: Settings, file: Path) -> None:
    """An environment under another name than the stored ones is a deliberate change."""
    expected = {env.name: env.checksum for env in stored.envs if env.name and env.checksum}
    if not expected or stored.has_edited_env_names:
        return
    for env in provided if isinstance(provided, list | tuple) else [provided]:
        if isinstance(env.env if isinstance(env, Copies) else env, str):
            label = read_env_label(env)
            if label.checksum and label.checksum != expected.get(label.name or "", label.checksum):
                raise MarlkitError(
                    f"The definition of {label.name} has changed since the run of {file}. Restore "
                    'it, or delete its "checksum" from a copy of that file to use it as it is.'
                )


def _check_unchanged(actual: str, stored: Settings, argument: str, file: Path) -> None:
    if stored.learned_from and not matches_checksum(stored.learned_from, actual):
        raise MarlkitError(
            f"The {argument} that {file} names is not what its run learned from. To use it all "
            'the same, delete "learned_from" from a copy of that file.'
        )


def _known[T](values: Sequence[T | None], argument: str, file: Path) -> list[T]:
    if None in values:
        raise MarlkitError(
            f"{file} cannot name the run's {argument}, which was not loaded from disk or by name. "
            f"Call marlkit.rerun with {argument}=."
        )
    return [value for value in values if value is not None]


def _names(names: Sequence[str | None], argument: str, file: Path) -> list[str]:
    fix = "add it as ENV" if argument == "env" else f"call marlkit.rerun with {argument}="
    return [check_stored_name(name, file, fix) for name in _known(names, argument, file)]
