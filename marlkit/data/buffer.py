"""The replay buffer."""

from collections.abc import Mapping

from marlkit.core.episodes import Episodes, Shard
from marlkit.core.spec import TeamSpec


class ReplayBuffer:
    """The latest shards that fit both limits, and always the very latest."""

    def __init__(self, spec: TeamSpec, max_steps: int, max_bytes: float) -> None:
        self.spec, self._max_steps, self._max_bytes = spec, max_steps, max_bytes
        self.shards: Mapping[int, Shard] = {}
        """Numbered as they came. It is replaced and never changed, so a checkpoint can keep it."""

    def add(self, episodes: Episodes) -> Episodes:
        """Store `episodes`, and return all that the buffer now holds."""
        first = max(self.shards, default=-1) + 1
        shards = {**self.shards, **dict(enumerate(episodes.shards, first))}
        steps = sum(len(shard.rewards) for shard in shards.values())
        size = sum(shard.bytes for shard in shards.values())
        while len(shards) > 1 and (steps > self._max_steps or size > self._max_bytes):
            oldest = shards.pop(next(iter(shards)))
            steps, size = steps - len(oldest.rewards), size - oldest.bytes
        self.shards = shards
        return Episodes(self.spec, list(shards.values()))
