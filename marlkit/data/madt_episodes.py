"""MADT's episodes, one `torch.save` each: a list of agents, each a list of steps."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.env import NO_ACTION
from marlkit.core.episodes import Shard
from marlkit.core.spec import TeamSpec
from marlkit.data.columns import Column
from marlkit.data.conversion import Recording
from marlkit.data.endings import before_limit, check_assumed_timeouts, endings_of, with_endings
from marlkit.data.fields import (
    Field,
    Sizes,
    check_piece,
    check_same_team,
    check_total,
    listing,
    reading,
)
from marlkit.data.shards import merge_shards
from marlkit.data.torch_file import is_torch_file, load_plain_data

ENTRY_AXES = {
    "state": ("state features",),
    "obs": ("features",),
    "action": (),
    "reward": (),
    "done": (),
    "available": ("actions",),
}
"""A step's entries, in order. MADT's own rollouts add a value after them."""
NOTES = (".json", ".md", ".txt")
MAX_NESTING = 8


def madt_files(path: Path) -> list[Path]:
    """Their names follow no rule. One that is cut to nothing must be reported, and not skipped."""
    files = listing(path) if path.is_dir() else [path]
    files = [file for file in files if file.is_file() and file.suffix.lower() not in NOTES]
    is_found = any(is_torch_file(file) for file in files if file.suffix.lower() != ".npz")
    return files if is_found else []


def read_madt_episodes(
    files: Sequence[Path], limit: int | None, shared_reward: bool | None
) -> tuple[TeamSpec, list[Shard]]:
    shards, flagged, total = [], [], 0
    parts: dict[Path, Sizes] = {}
    for episode, file in enumerate(files):
        with reading(file):
            agents = load_plain_data(file)
            recording, parts[file], is_over = _recording(agents, episode, shared_reward)
            spec, (shard,) = recording.convert(limit)
        check_same_team((part, parts[part]) for part in (files[0], file))
        with reading(file.parent):
            check_total(total := total + shard.bytes)
        shards.append(shard)
        flagged.append(is_over)
    # A time-out sets every agent's done too.
    over = np.array(flagged) & before_limit(np.concatenate([s.lengths for s in shards]), limit)
    shards = with_endings(list(merge_shards(shards)), endings_of(over, has_finals=False))
    if limit is None:
        with reading(files[0].parent):
            check_assumed_timeouts(shards)
    return spec, shards


def _recording(
    agents: Any, episode: int, shared_reward: bool | None
) -> tuple[Recording, Sizes, bool]:
    """Also whether every agent is done at the end."""
    if not _is_list(agents) or not all(map(_is_list, agents)):
        raise ValueError(f"episode {episode} should be a list of agents, each a list of steps")
    counts, sizes = np.array([len(steps) for steps in agents]), Sizes()
    lengths = counts.max(keepdims=True)
    steps = np.arange(lengths[0])

    def column(name: str, array: NDArray[Any]) -> Column:
        return Column(Field.of(name, array), lengths, padded=False, first_episode=episode)

    entries = {name: _gather(agents, name, sizes, episode) for name in ENTRY_AXES}
    # MADT's loader drops an agent's steps after its death, and a file may lack them too.
    stored = steps[:, None] < counts
    done = column("done", entries["done"])
    dead = np.logical_or.accumulate(done.flags())
    alive = np.insert(~dead[:-1], 0, True, axis=0)
    done.refuse("is not set where an agent's steps stop", alive & ~stored)
    done.refuse("is set for all before the last step", np.asarray(dead[:-1].all(-1)))
    states = column("state", entries["state"]).numbers(slice(1))
    masks = column("available", entries["available"]).flags()
    rewards = column("reward", entries["reward"]).numbers(slice(1), np.float64)
    combine_rewards: Any = np.sum if shared_reward is False else np.mean
    recording = Recording(
        observations=column("obs", entries["obs"]),
        actions=column("action", np.where(alive, entries["action"], NO_ACTION)),
        rewards=column("reward", combine_rewards(rewards, -1, where=alive)),
        masks=column("available", masks & alive[..., None]),
        # A dead agent's own view of the state is blank.
        states=column("state", states[steps, alive.argmax(-1)]),
    )
    return recording, sizes, bool(dead[-1].all())


def _gather(agents: list[list[Any]], name: str, sizes: Sizes, episode: int) -> NDArray[Any]:
    """One entry of every step, `[T,N,...]`, with zeros after an agent's last."""
    position, axes = list(ENTRY_AXES).index(name), ENTRY_AXES[name]

    def entry(slot: int, step: int) -> Any:
        entries = agents[slot][step]
        if not _is_list(entries) or len(entries) <= position:
            raise ValueError(f"agent {slot} has no {name}, in episode {episode} at step {step}")
        return entries[position]

    # A pickle can repeat one list at no cost, so the file's size bounds nothing.
    shape = (max(map(len, agents)), len(agents), *_leading_shape(entry(0, 0)))
    check_piece(f"{name} of episode {episode}", 8 * prod(shape))
    values = np.zeros(shape)
    declared = sizes.fit(Field.of(name, values), "steps", "agents", *axes)
    for slot, steps in enumerate(agents):
        for step in range(len(steps)):
            numbers = _numbers(entry(slot, step), shape[2:])
            if numbers is None:
                raise ValueError(
                    f"{name} of agent {slot} should be numbers of shape {shape[2:]}, "
                    f"in episode {episode} at step {step}"
                )
            values[step, slot] = numbers
    return declared.read()


def _numbers(entry: Any, shape: tuple[int, ...]) -> NDArray[np.float64] | None:
    try:
        fits = prod(_leading_shape(entry)) == prod(shape)
        return np.asarray(entry, np.float64).reshape(shape) if fits else None
    except (OverflowError, RuntimeError, TypeError, ValueError):
        return None


def _leading_shape(entry: Any) -> tuple[int, ...]:
    """The shape that nested lists have, if each is like the first."""
    shape: list[int] = []
    while _is_list(entry) and len(shape) < MAX_NESTING:
        shape.append(len(entry))
        entry = entry[0]
    return (*shape, *(np.shape(entry) if hasattr(entry, "__array__") else ()))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0
