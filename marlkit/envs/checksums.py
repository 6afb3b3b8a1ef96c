"""Checksums that identify an environment's definition by content."""

from collections.abc import Iterator, Mapping
from typing import Any

from marlkit.core.spec import TeamSpec
from marlkit.envs.source_checksums import find_class_file, hash_class, hash_data, is_library

LABEL_ATTRIBUTE = "_marlkit_label"


def hash_named_env(definition: Any, options: Mapping[str, Any], env: object) -> str | None:
    """Hash an environment that was built from a name.

    Args:
        definition: What the name stands for, as plain data. None if that cannot be read.
        options: The constructor's options.
        env: The new environment. The user's classes in it count, and installed ones do not.

    Returns:
        A SHA-256 digest. None if `definition` is None, or if an option is not plain data.
    """
    options = {key: value for key, value in options.items() if key != "render_mode"}
    sources = [part for part in _describe_layers(env, set()) if isinstance(part, str)]
    try:
        return None if definition is None else hash_data([definition, options, sources])
    except (TypeError, RecursionError):
        return None


def hash_unnamed_env(env: object, spec: TeamSpec) -> str | None:
    """Hash the classes of `env` and of what it wraps, and its spec. None if one has no source."""
    layers = list(_describe_layers(env, set()))
    agents = [
        (
            agent.name,
            [(part.shape, part.path, part.categories) for part in agent.parts],
            agent.actions,
            agent.first_action,
            agent.components and agent.components.categories,
        )
        for agent in spec.agents
    ]
    sizes = [agents, spec.state_size, spec.horizon, spec.shared_reward]
    return None if None in layers else hash_data([layers, sizes])


def _describe_layers(env: object, visited: set[int]) -> Iterator[str | tuple[str, str] | None]:
    """For `env` and each environment in it: a checksum, or a library class's package and name."""
    visited.add(id(env))
    attributes = getattr(env, "__dict__", {})
    if label := attributes.get(LABEL_ATTRIBUTE):
        yield label.checksum
        return
    cls: type = type(env)
    if not is_library(cls.__module__, find_class_file(cls)):
        yield hash_class(cls)
    elif not cls.__module__.startswith("marlkit.envs."):
        yield cls.__module__.partition(".")[0], cls.__name__
    for inner in list(attributes.values()):
        is_env = hasattr(type(inner), "step") and hasattr(type(inner), "reset")
        if is_env and id(inner) not in visited:
            yield from _describe_layers(inner, visited)
