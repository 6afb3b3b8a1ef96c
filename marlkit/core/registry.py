"""Plugins, found through entry points."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from marlkit.core.errors import MarlkitError, unknown_name

ENVIRONMENTS = "marlkit.envs"
ALGORITHMS = "marlkit.policies"
_KINDS = {ENVIRONMENTS: "environment", ALGORITHMS: "algorithm"}


@dataclass(frozen=True)
class EnvPlugin:
    """A family of environments. The entry point `X` gets the names `X`, `X-vN` and `X/...`."""

    make: Callable[..., Any]
    """`make(name, **options)` returns a PettingZoo parallel or a Gymnasium environment."""
    names: Sequence[str]
    """What `marlkit list` shows."""
    suggested: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By environment name, defaults for those training options that the algorithm has.

    Under an algorithm's name may stand more of them, for that algorithm alone.
    """
    read_definition: Callable[[str], Any] = str
    """`read_definition(name)` returns plain data that identifies the environment: by default, the
    name. For a name that refers to a file, return the file's parsed content.
    """

    def __post_init__(self) -> None:
        is_list = isinstance(self.names, Sequence) and not isinstance(self.names, str)
        if not (callable(self.make) and is_list and all(isinstance(n, str) for n in self.names)):
            raise MarlkitError("An EnvPlugin takes a function, and then a list of names.")


@cache
def _entry_points(group: str) -> dict[str, list[EntryPoint]]:
    """All that claim each name. The first gets it: marlkit's own, or else by package name."""
    claims: dict[str, list[EntryPoint]] = {}
    found = entry_points(group=group)
    for entry in sorted(found, key=lambda each: (_package(each) != "marlkit", _package(each))):
        claims.setdefault(entry.name, []).append(entry)
    return claims


def _package(entry: EntryPoint) -> str:
    return str(entry.dist and entry.dist.name)


def plugin_names(group: str) -> list[str]:
    return sorted(_entry_points(group))


def list_plugin_packages() -> frozenset[str]:
    """The top-level packages of marlkit and of the installed environment plugins."""
    entries = (entry for claims in _entry_points(ENVIRONMENTS).values() for entry in claims)
    return frozenset({"marlkit", *(re.split("[.:]", entry.value)[0] for entry in entries)})


def registered_name(group: str, plugin: type) -> str | None:
    """The name that a class is installed under. No plugin is imported to find out."""
    for name, (entry, *_) in _entry_points(group).items():
        # By identity, since an entry point may name a module that only re-exports the class.
        with suppress(MarlkitError):
            is_imported = entry.value.partition(":")[0].strip() in sys.modules
            if is_imported and load_plugin(group, name) is plugin:
                return name
    return None


def load_plugin(group: str, name: str) -> Any:
    if name not in _entry_points(group):
        raise unknown_name(_KINDS[group], name, plugin_names(group))
    entry = _entry_points(group)[name][0]
    try:
        plugin = entry.load()
        if group == ENVIRONMENTS and not isinstance(plugin, EnvPlugin):
            raise TypeError(f"{entry.value} is not a marlkit.EnvPlugin")
    except (Exception, SystemExit) as error:
        raise MarlkitError(
            f"The plugin {name!r} failed to load: {error!r}. Repair or uninstall {_package(entry)}."
        ) from error
    return plugin


def name_clashes() -> list[str]:
    """A line for each plugin that is ignored because another has its name."""
    return [
        f"The {kind} {name!r} of {_package(entry)} is ignored: {_package(first)} has that name."
        for group, kind in _KINDS.items()
        for name, (first, *others) in _entry_points(group).items()
        for entry in others
    ]


def environment_names() -> tuple[list[str], list[str]]:
    """The names that plugins offer, and the errors of the plugins that do not load."""
    names, errors = [], []
    for family in plugin_names(ENVIRONMENTS):
        try:
            names += load_plugin(ENVIRONMENTS, family).names
        except MarlkitError as error:
            errors.append(str(error))
    return list(dict.fromkeys(names)), errors
