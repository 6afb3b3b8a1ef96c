"""`Job`: a function that fills a folder, and may need the folders of other jobs."""

from collections.abc import Callable, Iterable, Mapping
from inspect import ismethod
from pathlib import Path
from typing import Any

from marlkit.core.errors import MarlkitError

MAX_JOBS = 100_000
NOT_SETTINGS = ("checkpoint_seconds", "device", "tensorboard")
"""Arguments that a resumed job may change."""
UNPORTABLE = frozenset('\\:*?"<>|')


class Job:
    """The call `function(folder, **arguments)`, which returns plain values.

    `name` is the folder's path within the sweep's. A `Job` among the arguments runs first, and
    the function gets its folder. A `Path` is an input, whose contents count as a setting.
    """

    def __init__(self, name: str, function: Callable[..., Any], /, **arguments: Any) -> None:
        if not isinstance(name, str) or not all(map(_is_folder_name, name.split("/"))):
            raise MarlkitError(
                f"{name!r} cannot name a job. Give a relative path, such as 'qmix/seed-0'."
            )
        # What a lambda, a closure, a partial or a method holds could change unnoticed.
        is_plain = callable(function) and not ismethod(function)
        if not is_plain or "<" in getattr(function, "__qualname__", "<"):
            raise MarlkitError(f"The job {name!r} needs a function from a module's top level.")
        self.name, self.function, self.arguments = name, function, arguments
        leaves: list[Any] = []
        map_leaves(leaves.append, arguments)
        self.needs = [leaf for leaf in leaves if isinstance(leaf, Job)]

    def __repr__(self) -> str:
        return f"Job({self.name!r}, {self.function.__qualname__})"

    def arguments_in(self, out: Path) -> dict[str, Any]:
        def place(leaf: Any) -> Any:
            if isinstance(leaf, Job):
                return out / leaf.name
            return leaf.absolute() if isinstance(leaf, Path) else leaf

        return dict(map_leaves(place, self.arguments))


def _is_folder_name(part: str) -> bool:
    is_plain = part.isprintable() and UNPORTABLE.isdisjoint(part)
    return is_plain and 0 < len(part.encode()) <= 200 and not part.startswith(".")


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_leaves(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(change, item) for item in value)
    return change(value)


def with_needs(jobs: Iterable[Job]) -> list[Job]:
    """`jobs` in their order, each after all that it needs."""
    ordered: dict[Job, None] = {}
    for given in jobs:
        if not isinstance(given, Job):
            raise MarlkitError(f"A job is a marlkit.Job; this is a {type(given).__name__}.")
        path = [given]
        while path:
            if missing := [need for need in path[-1].needs if need not in ordered]:
                path += reversed(missing)
            else:
                ordered[path.pop()] = None
        check_job_count(len(ordered))
    return list(ordered)


def check_job_count(count: int) -> None:
    if count > MAX_JOBS:
        raise MarlkitError(f"A sweep has up to {MAX_JOBS:,} jobs. Split this one.")
