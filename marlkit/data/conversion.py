"""Another tool's columns as shards. Every importer ends here."""

from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.env import NO_ACTION, UNDECIDED
from marlkit.core.episodes import Ending, Shard
from marlkit.core.spec import AgentSpec, Part, TeamSpec
from marlkit.data.columns import Column
from marlkit.data.fields import MAX_COUNTS, Flags, check_total
from marlkit.data.shards import SHARD_BYTES


@dataclass(frozen=True)
class Recording:
    """Columns of the same episodes. The shapes are a row's."""

    observations: Column
    """[N,O]"""
    actions: Column
    """[N]"""
    rewards: Column
    """[], [1] or [N]"""
    masks: Column | None = None
    """[N,A]"""
    states: Column | None = None
    """[S]"""
    no_op_means_dead: bool = True
    """SMAC's rule: an agent whose one legal action is 0 is absent."""
    finished: Flags | None = None
    """[T+E,N], the agents that are absent from a step or final row, whatever it stores for them."""

    @property
    def has_finals(self) -> bool:
        """Whether all that a learner would bootstrap from was kept."""
        columns = self.observations, self.masks, self.states
        return all(column.has_finals for column in columns if column)

    def convert(
        self, horizon: int | None, shared_reward: bool | None = None
    ) -> tuple[TeamSpec, list[Shard]]:
        """Each episode is TRUNCATED_UNSEEN, which assumes nothing, until `with_endings`.

        Args:
            horizon: The time limit in steps, if it is known.
            shared_reward: Whether the team's reward is the agents' mean, and not their sum. None
                means that it is if the present agents' rewards are always equal.
        """
        lengths = self.actions.lengths
        if horizon and lengths.max() > horizon:
            raise ValueError(
                f"episode {self.actions.first_episode + lengths.argmax()} has {lengths.max()} "
                f"steps, and episode_length is {horizon}"
            )
        agents, features = self.observations.row_shape
        actions = self.masks.row_shape[-1] if self.masks else self._count_actions()
        state_size = prod((self.states or self.observations).row_shape)
        row_bytes = agents * (4 * features + actions + 8) + 4 * state_size + 8
        check_total(row_bytes * int((lengths + 1).sum()))
        shards, told = [], []
        for episodes in self._blocks(row_bytes):
            rewards = self.rewards.numbers(episodes, np.float64)
            told.append(rewards.reshape(len(rewards), -1))
            shards.append(self._shard(episodes, actions, told[-1].sum(-1)))
        common = [_common_reward(*pair) for pair in zip(told, shards, strict=True)]
        if shared_reward is None:
            shared_reward = all(rewards is not None for rewards in common)
        if shared_reward:
            shards = [
                replace(shard, rewards=_average_rewards(each, shard) if same is None else same)
                for shard, each, same in zip(shards, told, common, strict=True)
            ]
        team = (AgentSpec(f"agent_{slot}", (Part((features,)),), actions) for slot in range(agents))
        return TeamSpec(tuple(team), state_size, horizon, shared_reward), shards

    def _blocks(self, row_bytes: int) -> list[slice]:
        """Ranges of episodes, so that the padding and the stored type of only one is in memory."""
        rows = self.actions.lengths + 1
        if self.observations.padded:
            rows = np.full_like(rows, self.observations.field.shape[1])
        firsts = np.flatnonzero(np.diff(rows.cumsum() * row_bytes // SHARD_BYTES, prepend=-1))
        return [slice(*ends) for ends in pairwise([*firsts.tolist(), len(rows)])]

    def _count_actions(self) -> int:
        taken, limit = self.actions.read().astype(np.float64), MAX_COUNTS["actions"]
        valid = (taken >= NO_ACTION) & (taken < limit) & (taken == np.floor(taken))
        self.actions.refuse(f"is not a whole number from -1 to {limit - 1:,}", ~valid)
        if (dtype := self.actions.field.dtype).kind == "u":
            fault = f"holds {np.iinfo(dtype).max}, which may be -1 cast to {dtype}"
            self.actions.refuse(fault, taken == np.iinfo(dtype).max, fix="Use a signed dtype")
        return max(int(taken.max()) + 1, 1)

    def _shard(self, episodes: slice, action_count: int, rewards: NDArray[np.float64]) -> Shard:
        lengths = self.actions.lengths[episodes]
        ends = lengths.cumsum()

        def with_finals(column: Column, rows: NDArray[Any]) -> NDArray[Any]:
            return rows if column.has_finals else np.insert(rows, ends, 0, axis=0)

        features = with_finals(self.observations, self.observations.numbers(episodes))
        states = features.reshape(len(features), -1)
        if self.states:
            states = with_finals(self.states, self.states.numbers(episodes))
        taken = self.actions.read(episodes)
        if self.masks:
            masks = with_finals(self.masks, self.masks.flags(episodes))
        else:
            present = taken != NO_ACTION
            final = present[ends - 1] & self.observations.has_finals
            masks = np.insert(present, ends, final, axis=0)[..., None].repeat(action_count, -1)
        played = np.delete(np.arange(len(masks)), ends + np.arange(len(ends)))
        if self.finished is not None:
            first_row = int((self.actions.lengths[: episodes.start] + 1).sum())
            finished = self.finished[first_row : first_row + len(masks)]
            masks &= ~finished[..., None]
            taken = np.where(finished[played], np.int8(NO_ACTION), taken)
        actions = self._legal_actions(taken, masks[played], episodes)
        if self.masks and self.no_op_means_dead:
            masks[..., 0] &= masks[..., 1:].any(-1)
        return Shard(
            features=features,
            masks=masks,
            states=states if self.states else states.copy(),
            actions=np.where(masks[played].any(-1), actions, NO_ACTION),
            rewards=rewards,
            lengths=lengths,
            endings=np.full(len(lengths), Ending.TRUNCATED_UNSEEN, np.int8),
            won=np.full(len(lengths), UNDECIDED, np.int8),
        )

    def _legal_actions(self, taken: NDArray[Any], masks: Flags, episodes: slice) -> NDArray[Any]:
        """`taken [T,N]` as integers, given `masks [T,N,A]`."""
        chosen = taken[..., None] == np.arange(masks.shape[-1])
        idle = (taken == NO_ACTION) | (taken == 0)
        legal = np.where(masks.any(-1), (chosen & masks).any(-1), idle)
        mask_name = self.masks.field.name if self.masks else "its mask"
        self.actions.refuse(f"holds one that {mask_name} forbids", ~legal, episodes)
        return np.ascontiguousarray(chosen.argmax(-1))


def _average_rewards(rewards: NDArray[np.float64], shard: Shard) -> NDArray[np.float64]:
    """`[T]`, the mean of `rewards [T,N]` over the present agents."""
    present = shard.actions != NO_ACTION
    return np.asarray(rewards.sum(-1, where=present) / np.maximum(present.sum(-1), 1))


def _common_reward(told: NDArray[np.float64], shard: Shard) -> NDArray[np.float64] | None:
    """The one reward `[T]` in `told [T,1 or N]`, if agents differ only by 0 for the absent."""
    largest = told[np.arange(len(told)), np.abs(told).argmax(-1)]
    # One reward that was computed separately for each agent may differ by a rounding error.
    is_equal = np.isclose(told, largest[:, None], rtol=1e-6, atol=0)
    agrees = is_equal | ((told == 0) & (shard.actions == NO_ACTION))
    return largest if agrees.all() else None
