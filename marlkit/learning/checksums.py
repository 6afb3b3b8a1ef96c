"""Checksums of a run's inputs: its tasks, its datasets, its starting policy and its environments.

Release 0.5.0 stored a CRC-32 of a part of the content. Those checksums are now followed by a
hyphen and a SHA-256 digest of all of it, so that files of both releases can be verified.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from marlkit.core.episodes import Episodes
from marlkit.core.files import checksum
from marlkit.core.identity import compute_policy_checksum
from marlkit.core.policy import Policy
from marlkit.core.spec import TeamSpec
from marlkit.envs.names import Label
from marlkit.envs.opening import Copies, open_env


def matches_checksum(stored: str, actual: str) -> bool:
    """Whether `stored` equals `actual`, or the part of it that release 0.5.0 stored."""
    return stored in (actual, actual.partition("-")[0])


def sizes_checksum(specs: Sequence[TeamSpec]) -> str:
    sizes = [(spec.size, spec.features, spec.actions, spec.state_size) for spec in specs]
    blocks = [[(b.name, b.count, b.fields) for b in s.blocks + s.state_blocks] for s in specs]
    return checksum(repr((sizes, blocks)), {})


def data_checksum(datasets: Sequence[Episodes]) -> str:
    """Hash every array of `datasets`, independently of how the episodes are sharded."""
    crcs, total_digest = [], hashlib.sha256()
    for data in datasets:
        crc = zlib.crc32(data.lengths.tobytes() + data.returns.tobytes())
        digests: dict[str, Any] = defaultdict(hashlib.sha256)
        for shard in data.stretches():
            crc = zlib.crc32(np.ascontiguousarray(shard.actions).data, crc)
            for name, array in shard.arrays.items():
                digests[name].update(np.ascontiguousarray(array).data)
        crcs.append(crc)
        total_digest.update(b"".join(digest.digest() for digest in digests.values()))
    return f"{checksum(repr(crcs), {})}-{total_digest.hexdigest()}"


def weights_checksum(policy: Policy) -> str:
    return f"{checksum('', policy.state_dict())}-{compute_policy_checksum(policy)}"


def read_env_label(env: str | Copies) -> Label:
    """Open one copy of `env`, without workers, for its full name and its checksum."""
    source = env.env if isinstance(env, Copies) else env
    with open_env(Copies(source, copies=1, workers=0)) as (_, label):
        return label
