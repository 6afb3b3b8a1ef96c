"""A dataset, and the views of it that copy no episode."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from marlkit.core.episodes import Episodes, Shard
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Count
from marlkit.core.spec import TeamSpec
from marlkit.core.staging import Layout, open_output
from marlkit.data.choosing import Numbers, dealt, numbers_of, passing
from marlkit.data.folder import DATASET_LAYOUT, FolderWriter, read_folder
from marlkit.data.summary import DatasetSummary, summary_of


@dataclass(frozen=True)
class DataSource:
    """The arguments of `load_dataset`."""

    path: str
    episode_length: Count | None = None
    env: str | None = None


class Dataset(Episodes):
    def __init__(
        self,
        spec: TeamSpec,
        shards: Sequence[Shard],
        env: str | None = None,
        *,
        chosen: Numbers | None = None,
    ) -> None:
        super().__init__(spec, shards, chosen=chosen)
        self.env = env
        """The name of the environment that it was recorded in, if a name alone rebuilds that."""
        self.source: DataSource | None = None
        """How to load it again; None for a view, or for one that is in memory only."""

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the directory `path`. With `overwrite`, replace its dataset once all is written."""
        _save_together({"": self}, Path(path), DATASET_LAYOUT, overwrite)

    def summarise(self, bins: int = 12) -> DatasetSummary:
        """Its sizes, returns, lengths and wins, and a histogram of up to `bins` bins."""
        return summary_of(self, self.env, bins)

    def select(self, which: ArrayLike) -> "Dataset":
        """A view of some episodes: give their numbers, or a boolean for each episode."""
        chosen = self._numbers()[numbers_of(which, len(self))]
        return Dataset(self.spec, self._stored, self.env, chosen=chosen)

    def filter(
        self,
        *,
        min_return: float | None = None,
        max_return: float | None = None,
        min_length: int | None = None,
        max_length: int | None = None,
        won: bool | None = None,
        best: float | None = None,
    ) -> "Dataset":
        """A view of the episodes within the limits, or of the `best` share of those by return."""
        return self.select(passing(self, min_return, max_return, min_length, max_length, won, best))

    def split(self, shares: float | Sequence[float] = 0.9, seed: int = 0) -> list["Dataset"]:
        """Views that share out whole episodes at random. Any remainder is the last of them."""
        return [self.select(numbers) for numbers in dealt(len(self), shares, seed)]

    def _numbers(self) -> Numbers:
        return np.arange(len(self)) if self._chosen is None else self._chosen


def open_folder(folder: Path) -> Dataset:
    """The arrays are checked, and stay on disk."""
    data = Dataset(*read_folder(folder))
    data.source = DataSource(str(folder.absolute()))
    return data


def join_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """A view of the episodes of one task's datasets, in order."""
    given = list(datasets) if isinstance(datasets, Sequence) else []
    if not given or not all(isinstance(each, Dataset) for each in given):
        raise MarlkitError("`datasets` must be a list of datasets: see load_dataset.")
    first = given[0]
    named = next((each for each in given if each.env), first)
    for other in given:
        for model in (named, first):
            for what, ours, theirs in _differences(model, other):
                raise MarlkitError(
                    f"Datasets {given.index(model) + 1} and {given.index(other) + 1} are of "
                    f"different tasks: they differ in {what} ({ours} and {theirs}). "
                    "To learn from both, give pretrain both."
                )
    offsets = np.cumsum([0, *(each._firsts[-1] for each in given[:-1])])
    return Dataset(
        # Those that were recorded before their environment declared blocks have none.
        next((each.spec for each in given if each.spec.blocks), first.spec),
        [shard for each in given for shard in each._stored],
        first.env if all(each.env for each in given) else None,
        chosen=np.concatenate([d._numbers() + at for d, at in zip(given, offsets, strict=True)]),
    )


def _differences(first: Dataset, second: Dataset) -> Iterator[tuple[str, object, object]]:
    ours, theirs = first.spec, second.spec
    traits: dict[str, tuple[object, object]] = {
        "their environments": (first.env or second.env, second.env or first.env),
        "the number of agents": (ours.size, theirs.size),
        "observation features": (ours.features, theirs.features),
        "actions": (ours.actions, theirs.actions),
        "state features": (ours.state_size, theirs.state_size),
        "the time limit": (ours.horizon, theirs.horizon),
        "whether the reward is shared": (ours.shared_reward, theirs.shared_reward),
    }
    if ours.blocks and theirs.blocks:
        traits["their blocks"] = (
            ours.blocks + ours.state_blocks,
            theirs.blocks + theirs.state_blocks,
        )
    for slot, agents in enumerate(zip(ours.agents, theirs.agents, strict=False)):
        traits[f"agent {slot}"] = agents
    return ((what, one, other) for what, (one, other) in traits.items() if one != other)


def save_parts(parts: Sequence[Dataset], folder: Path, overwrite: bool) -> dict[Path, Dataset]:
    """Save a split as part-1, part-2 and so on."""
    if overwrite and (stale := folder / f"part-{len(parts) + 1}").exists():
        raise MarlkitError(f"{stale} is of another split. Delete it, or choose another folder.")
    datasets = {f"part-{index}": part for index, part in enumerate(parts, 1)}
    patterns = tuple(f"{name}/{glob}" for name in datasets for glob in DATASET_LAYOUT.patterns)
    _save_together(datasets, folder, Layout("split", patterns), overwrite)
    return {folder / name: part for name, part in datasets.items()}


def _save_together(
    datasets: Mapping[str, Dataset], directory: Path, layout: Layout, overwrite: bool
) -> None:
    """Save `datasets` by subdirectory in one commit, since one may be the source of the others."""
    if not all(datasets.values()):
        raise MarlkitError(f"There are no episodes to save in {directory}.")
    with open_output(directory, layout, overwrite) as output:
        output.stage()
        try:
            for name, data in datasets.items():
                writer = FolderWriter(output.path / name, data.spec, data.env)
                writer.publish(writer.write(data.stretches()))
        except BaseException:
            shutil.rmtree(output.path, ignore_errors=True)
            raise
