"""Environments by name."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from marlkit.core.errors import MarlkitError, unknown_name
from marlkit.core.options import refuse_unknown_options
from marlkit.core.registry import ENVIRONMENTS, environment_names, load_plugin, plugin_names
from marlkit.core.user_code import load_callable
from marlkit.envs.adaptation import as_parallel
from marlkit.envs.checksums import LABEL_ATTRIBUTE, hash_named_env
from marlkit.envs.copies import AnyParallelEnv
from marlkit.envs.name_options import split_name, task_name
from marlkit.envs.source_checksums import hash_module


@dataclass(frozen=True)
class Label:
    """What `make_env` knows of an environment that it made."""

    name: str | None
    """Builds it again, options included. None if one of them is not a literal."""
    suggested: Mapping[str, Any]
    checksum: str | None = None
    """Of its definition, wherever that is stored. None if the definition cannot be read."""

    def suggested_for(self, algorithm: str) -> dict[str, Any]:
        return {**self.suggested, **self.suggested.get(algorithm, {})}


def make_env(name: str, **options: Any) -> AnyParallelEnv:
    """A PettingZoo parallel environment. `options` go to its constructor, over any in `name`."""
    return env_factory(name, **options)()


def label_of(env: AnyParallelEnv) -> Label:
    # vars(), because wrappers forward attributes, and a wrapped environment is another one.
    label: Label = vars(env).get(LABEL_ATTRIBUTE, Label(None, {}))
    return label


def env_factory(name: str, **options: Any) -> Callable[[], AnyParallelEnv]:
    name, named = split_name(name)
    options = named | options
    task = task_name(name, options)
    family = re.sub(r"/.*|-v\d+$", "", name)
    if family in plugin_names(ENVIRONMENTS) and ".py:" not in name:
        plugin = load_plugin(ENVIRONMENTS, family)
        make, suggested = partial(plugin.make, name), plugin.suggested.get(name, {})
        read_definition = partial(plugin.read_definition, name)
    elif ":" in name:
        make, suggested = load_callable(name, "environment", "function or class"), {}
        source, _, attribute = name.rpartition(":")
        read_definition = partial(_describe_callable, hash_module(source), attribute)
    else:
        raise unknown_name("environment", name, environment_names()[0])

    def build() -> AnyParallelEnv:
        env = as_parallel(call_with_options(make, options))
        checksum = hash_named_env(read_definition(), options, env)
        vars(env)[LABEL_ATTRIBUTE] = Label(task, suggested, checksum)
        return env

    return build


def _describe_callable(source_checksum: str | None, attribute: str) -> list[str] | None:
    return None if source_checksum is None else [source_checksum, attribute]


def call_with_options(make: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    """`make(**options)`, with a suggestion in place of the TypeError for a misspelt option."""
    signature = inspect.signature(make)
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        refuse_unknown_options(options, list(parameters))
    try:
        signature.bind(**options)
    except TypeError as error:
        raise MarlkitError(f"The environment's options do not fit: {error}.") from None
    return make(**options)
