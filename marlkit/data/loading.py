"""`load_dataset`, for marlkit's folders and other tools' files."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path

from marlkit.core.episodes import Shard
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Count, checked
from marlkit.core.spec import TeamSpec
from marlkit.data.array_files import is_npz, open_array_file
from marlkit.data.dataset import Dataset, DataSource, open_folder
from marlkit.data.endings import warn_of_unlearned_reward
from marlkit.data.fields import listing, reading
from marlkit.data.folder import MANIFEST
from marlkit.data.hdf5 import hdf5_files
from marlkit.data.lfs_pointers import report_lfs_pointers
from marlkit.data.madt_episodes import madt_files, read_madt_episodes
from marlkit.data.plain_episodes import convert_plain_fields
from marlkit.data.plain_fields import open_fields_by_role
from marlkit.data.pymarl_episodes import ROW_AXES, read_pymarl_episodes
from marlkit.data.vault_episodes import read_vault_episodes
from marlkit.data.vault_store import is_vault
from marlkit.envs.opening import EnvLike, open_env

Importer = Callable[[int | None, bool | None], tuple[TeamSpec, list[Shard]]]
"""Takes `episode_length`, and the environment's `shared_reward`."""


def load_dataset(
    path: str | PathLike[str], *, episode_length: int | None = None, env: EnvLike | None = None
) -> Dataset:
    """Open a dataset's folder, or import PyMARL's HDF5, a Vault, MADT's files or an .npz file.

    Args:
        path: The file or directory.
        episode_length: The time limit of imported episodes, in steps. It divides steps that have
            no end flags, and tells a timeout from a termination where the file does not.
        env: The environment whose name, agents, spaces and blocks the episodes take. Imported
            rewards for each agent are combined as it combines them.

    Raises:
        MarlkitError: If the file is damaged, is ambiguous, or contradicts an argument.
    """
    path = Path(path)
    if episode_length is not None:
        episode_length = checked("episode_length", episode_length, Count)
    env_spec, env_name = None, None
    if env is not None:
        with open_env(env) as (team, label):
            env_spec, env_name = team.spec, label.name
    with reading(path):
        is_ours = (path / MANIFEST).is_file()
    with report_lfs_pointers(path):
        if is_ours:
            data = open_folder(path)
        else:
            shared_reward = env_spec.shared_reward if env_spec else None
            data = Dataset(*_find_importer(path)(episode_length, shared_reward))
    if not is_ours:
        warn_of_unlearned_reward(path, data.shards)
    elif episode_length is not None:
        _check_stored_limit(data, episode_length, path)
    if env_spec:
        _check_env_sizes(data, env_spec, path)
        data = Dataset(env_spec, data.shards, env_name)
    if env is None or data.env:
        data.source = DataSource(
            str(path.absolute()), episode_length, None if env is None else data.env
        )
    return data


def _check_stored_limit(data: Dataset, episode_length: int, path: Path) -> None:
    horizon, longest = data.spec.horizon, data.lengths.max()
    if horizon not in (None, episode_length) or longest > episode_length:
        stored = f"a time limit of {horizon}" if horizon else f"an episode of {longest}"
        raise MarlkitError(
            f"{path} is a marlkit dataset with {stored} steps, which episode_length="
            f"{episode_length} cannot change. Omit episode_length (--episode-length)."
        )


def _check_env_sizes(data: Dataset, env_spec: TeamSpec, path: Path) -> None:
    ours, theirs = (
        f"{s.size} agents, {s.features} features, {s.actions} actions and a state of {s.state_size}"
        for s in (data.spec, env_spec)
    )
    if ours != theirs:
        raise MarlkitError(f"{path} has {ours}, and the environment has {theirs}.")


def _read_array_files(
    files: list[Path], limit: int | None, shared_reward: bool | None
) -> tuple[TeamSpec, list[Shard]]:
    """Either container may hold either layout. By default HDF5 is PyMARL's, and .npz is plain."""
    with open_array_file(files[0]) as openers:
        is_plain = is_npz(files[0]) or (len(files) == 1 and "observations" in openers)
        if is_plain and not openers.keys() >= ROW_AXES.keys():
            return convert_plain_fields(open_fields_by_role(openers, limit), limit, shared_reward)
    return read_pymarl_episodes(files, limit)


def _find_importer(path: Path) -> Importer:
    with reading(path):
        if importer := _importer_of(path):
            return importer
        folders = filter(Path.is_dir, listing(path)) if path.is_dir() else ()
        qualities = {f: _importer_of(f) for f in folders if is_vault(f) or madt_files(f)}
    if len(qualities) > 1:
        raise MarlkitError(
            f"{path} holds several datasets: {', '.join(folder.name for folder in qualities)}. "
            f"Name one, such as {next(iter(qualities))}."
        )
    if importer := next(iter(qualities.values()), None):
        return importer
    raise MarlkitError(
        f"There is no dataset at {path}: it needs a folder with {MANIFEST}, an .npz file, "
        "PyMARL's .h5 files, an OG-MARL Vault, or MADT's episode files."
    )


def _importer_of(path: Path) -> Importer | None:
    if path.is_file() and is_npz(path):
        return partial(_read_array_files, [path])
    if is_vault(path):
        return partial(read_vault_episodes, path)
    if files := hdf5_files(path):
        return partial(_read_array_files, files)
    if files := madt_files(path):
        return partial(read_madt_episodes, files)
    return None
