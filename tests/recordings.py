"""Small made-up recordings in PyMARL's HDF5, with every way that a battle can end."""

import h5py
import numpy as np

from marlkit import Ending

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9000\n"
LIMIT = 5
# Length, allies left, enemies left, whether `terminated` is set; the ending, and who won.
BATTLES = [
    (3, 1, 0, 1, Ending.TERMINATED, 1),
    (2, 0, 1, 1, Ending.TERMINATED, 0),
    (4, 0, 0, 1, Ending.TERMINATED, 0),
    (LIMIT, 2, 0, 1, Ending.TERMINATED, 1),
    (LIMIT, 0, 2, 1, Ending.TERMINATED, 0),
    (LIMIT, 1, 1, 1, Ending.TRUNCATED, 0),
    (LIMIT, 1, 1, 0, Ending.TRUNCATED, 0),
    (3, 2, 2, 1, Ending.TRUNCATED_UNSEEN, -1),
    (3, 2, 2, 0, Ending.TRUNCATED, -1),
]


def battles():
    """Two marines against two, in SMAC's layout. agent_1 dies a step before the end, if it dies."""
    rng, shape = np.random.default_rng(0), (len(BATTLES), LIMIT + 1)
    fields = {
        "obs": rng.random((*shape, 2, 20), np.float32).astype("f2").astype("f4"),
        "state": np.ones((*shape, 30), np.float32),
        "avail_actions": np.tile(np.int32([0, 1, 1, 1, 1, 1, 1, 0]), (*shape, 2, 1)),
        "actions": rng.integers(1, 7, (*shape, 2, 1)),
        "reward": rng.integers(5, size=(*shape, 1)).astype(np.float32),
        "terminated": np.zeros((*shape, 1), np.uint8),
        "filled": np.zeros((*shape, 1), np.int64),
    }
    for episode, (length, allies, enemies, flag, *_) in enumerate(BATTLES):
        one = {name: array[episode] for name, array in fields.items()}
        one["filled"][: length + 1], one["terminated"][length - 1] = 1, flag
        one["state"][length, 8 + 3 * enemies : 14] = 0
        for slot in range(allies, 2):
            dead = slice(length - slot, None)
            one["obs"][dead, slot] = one["actions"][dead, slot] = 0
            one["state"][dead, 4 * slot : 4 * slot + 4] = 0
            one["avail_actions"][dead, slot] = np.arange(8) == 0
    return fields


def write(path, fields, **options):
    with h5py.File(path, "w") as file:
        for name, array in fields.items():
            file.create_dataset(name, data=array, **options)
    return path


def whole(data, name):
    return np.concatenate([shard.arrays[name] for shard in data.shards])
