"""What a team is: its agents and the sizes of their arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from operator import mul
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from marlkit.core.blocks import Blocks, check_blocks, columns_in, merge_blocks, width_of
from marlkit.core.errors import MarlkitError
from marlkit.core.masks import find_observation_key
from marlkit.core.options import Count, Natural

MAX_JOINT_ACTIONS = 4096
"""Of one agent's MultiDiscrete space, since the network gives each combination a score."""


@dataclass(frozen=True)
class Part:
    """One array of an observation. Its entries become consecutive features."""

    shape: Annotated[tuple[Natural, ...], Meta(max_length=64)]
    path: tuple[str | int, ...] = ()
    """The keys that lead to it inside a Dict or Tuple observation."""
    categories: tuple[tuple[int, Count], ...] = ()
    """The first value and number of values of each entry, if the entries are made one-hot."""

    @property
    def features(self) -> int:
        return sum(count for _, count in self.categories) if self.categories else prod(self.shape)


@dataclass(frozen=True)
class AgentSpec:
    name: str
    parts: tuple[Part, ...]
    actions: Count
    first_action: int = 0
    """What the environment calls action 0."""
    components: Part | None = None
    """Of a MultiDiscrete action. Its combinations are the actions, with the last entry fastest."""

    def __post_init__(self) -> None:
        if self.components is None:
            return
        counts = [count for _, count in self.components.categories]
        if any(product > MAX_JOINT_ACTIONS for product in accumulate(counts, mul)):
            raise MarlkitError(
                f"The MultiDiscrete actions of agent {self.name!r} have over {MAX_JOINT_ACTIONS} "
                "combinations, which is the limit. Share the entries among several agents."
            )
        if prod(counts) != self.actions or prod(self.components.shape) != len(counts):
            raise MarlkitError(f"The actions of agent {self.name!r} do not match their components.")

    @property
    def features(self) -> int:
        return sum(part.features for part in self.parts)

    def env_action(self, index: int) -> Any:
        """Action `index` in the environment's numbering: an int, or a MultiDiscrete's lists."""
        action = self.sent_action(index)
        return action if self.components is None else action.tolist()

    def sent_action(self, index: int) -> Any:
        """What to send for action `index`. PettingZoo wants an action from idle agents too."""
        if self.components is None:
            return self.first_action + max(index, 0)
        firsts, counts = zip(*self.components.categories, strict=True)
        entries = np.add(firsts, np.unravel_index(max(index, 0), counts))
        return entries.reshape(self.components.shape)

    def action_index(self, action: Any) -> int:
        """The inverse of `env_action`."""
        if self.components is None:
            return int(action) - self.first_action
        firsts, counts = zip(*self.components.categories, strict=True)
        return int(np.ravel_multi_index(tuple(np.ravel(action) - firsts), counts))


@dataclass(frozen=True)
class TeamSpec:
    """N agents, with at most O features and A actions each, and a state of S features."""

    agents: tuple[AgentSpec, ...]
    state_size: Natural
    horizon: Count | None = None
    """The environment's time limit, where it declares one."""
    shared_reward: bool = False
    """Whether each agent is told the team's reward, and not its own share."""
    blocks: Blocks = ()
    """What each agent's features mean, where the environment declares that."""
    state_blocks: Blocks = ()

    def __post_init__(self) -> None:
        for width in {agent.features for agent in self.agents} if self.blocks else ():
            check_blocks(self.blocks, width, "an observation")
        for block in self.blocks:
            if block.first_action is not None and block.first_action + block.count != self.actions:
                raise MarlkitError(
                    f"The {block.count} actions aimed at {block.name!r} start at "
                    f"{block.first_action}, so they are not the last of {self.actions}."
                )
        check_blocks(self.state_blocks, self.state_size, "the state")

    @property
    def size(self) -> int:
        return len(self.agents)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(agent.name for agent in self.agents)

    @cached_property
    def features(self) -> int:
        return max(agent.features for agent in self.agents)

    @cached_property
    def actions(self) -> int:
        return max(agent.actions for agent in self.agents)

    @cached_property
    def is_real_feature(self) -> NDArray[np.bool_]:
        """`[N,O]`, false for the padding of an agent that has fewer features."""
        return np.arange(self.features) < np.array([[agent.features] for agent in self.agents])

    def team_reward(self, rewards: Mapping[Any, Any]) -> float:
        total = float(sum(rewards.values()))
        return total / len(rewards) if self.shared_reward and rewards else total

    def without_blocks(self) -> "TeamSpec":
        return replace(self, blocks=(), state_blocks=())

    @staticmethod
    def union(specs: Sequence["TeamSpec"]) -> "TeamSpec":
        """The sizes of a model that has room for each of `specs`."""
        if all(spec == specs[0] for spec in specs):
            return specs[0]
        blocks = merge_blocks([spec.blocks for spec in specs])
        state_blocks = merge_blocks([spec.state_blocks for spec in specs])
        actions = max(spec.actions for spec in specs)
        blocks = tuple(
            each if each.first_action == actions - each.count else replace(each, first_action=None)
            for each in blocks
        )
        features = max(width_of(blocks), *(spec.features for spec in specs))
        # Equal parts are kept, so that their images still go through convolutions.
        parts = {agent.parts for spec in specs for agent in spec.agents}
        is_alike = len(parts) == 1 and specs[0].features == features
        widest = AgentSpec("", parts.pop() if is_alike else (Part((features,)),), actions)
        size = max(spec.size for spec in specs)
        return TeamSpec(
            agents=tuple(replace(widest, name=f"agent_{slot}") for slot in range(size)),
            state_size=max(width_of(state_blocks), *(spec.state_size for spec in specs)),
            blocks=blocks,
            state_blocks=state_blocks,
        )

    def check_room_for(self, task: "TeamSpec", *, with_state: bool) -> None:
        """Refuse a task that is too large for a model of these sizes."""
        for agent, other in zip(self.agents, task.agents, strict=False):
            keys = dict.fromkeys(part.path[0] for part in agent.parts if part.path)
            key = find_observation_key(keys)
            if key and all(part.path[:1] != (key,) for part in other.parts):
                raise MarlkitError(
                    f"The policy takes the observation's {key!r} as features, and that key is "
                    "now read as the action mask. Train the policy again."
                )
        sizes = {
            "agents": (self.size, task.size),
            "observation features": (self.features, task.features),
            "actions": (self.actions, task.actions),
        }
        if with_state:
            sizes["state features"] = (self.state_size, task.state_size)
        for what, (room, needed) in sizes.items():
            if needed > room:
                raise MarlkitError(
                    f"The policy does not fit this environment: it has room for {room} {what}, "
                    f"and the environment has {needed}. Train it with room=[ENV] (--room ENV)."
                )
        layouts = {"observation features": (self.blocks, task.blocks)}
        if with_state:
            layouts["state features"] = (self.state_blocks, task.state_blocks)
        for what, (ours, theirs) in layouts.items():
            room, needed = sizes[what]
            if ours and theirs:
                columns_in(ours, theirs)
            elif ours and needed != room:
                raise MarlkitError(
                    f"The policy aligns its {room} {what} by blocks, and the environment declares "
                    f'none for its {needed}. Declare them, or train with padding="end".'
                )
