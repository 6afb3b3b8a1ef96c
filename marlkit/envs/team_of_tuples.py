"""A Gymnasium environment whose spaces are tuples, with one member for each agent."""

from typing import Any

import numpy as np
from gymnasium.spaces import Tuple

from marlkit.core.errors import MarlkitError
from marlkit.core.masks import find_info_key, is_mapping
from marlkit.core.spaces import describe_agent
from marlkit.envs.conventions import split_reset
from marlkit.envs.team_of_one import TeamOfOne


def has_tuples(observation_space: Any, action_space: Any) -> bool:
    are_tuples = isinstance(observation_space, Tuple) and isinstance(action_space, Tuple)
    return are_tuples and len(observation_space) == len(action_space)


class TeamOfTuples(TeamOfOne):
    def __init__(self, env: Any, observation_space: Any, action_space: Any) -> None:
        super().__init__(env, observation_space, action_space)
        # The tuple needs an action from those who have left too.
        self._idle = {
            agent: describe_agent(agent, self.observation_spaces[agent], space).sent_action(0)
            for agent, space in self.action_spaces.items()
        }

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, info = self._reset_env(seed, options)
        self.agents = list(self.possible_agents)
        observations = self._by_agent(observations, "observations from reset()")
        return observations, self._add_masks(self.agents, observations, self._infos(info))

    def step(self, actions: dict[str, Any]) -> Any:
        chosen = tuple(actions[a] if a in self.agents else idle for a, idle in self._idle.items())
        observations, reward, terminated, truncated, info = self._step_env(chosen)
        # A single number is the team's, and must count once in the sum.
        earned = reward if _is_sequence(reward) else [reward] + [0.0] * (len(chosen) - 1)
        seen = self._by_agent(observations, "observations from step()")
        ended, cut = self._flags(terminated), self._flags(truncated)
        remaining = [agent for agent in self.agents if not ended[agent]]
        self.agents = [agent for agent in remaining if not cut[agent]]
        infos = self._add_masks(remaining, seen, self._infos(info))
        return seen, self._by_agent(earned, "rewards from step()"), ended, cut, infos

    def _split_space(self, space: Any) -> dict[str, Any]:
        return {f"agent_{index}": member for index, member in enumerate(space)}

    def _reset_env(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        result = self._reset_convention.reset_env(self.env, seed, options)
        observations, info = split_reset(result)
        # Two agents' Dict observations, without an info, look like (observations, info).
        return (result, {}) if is_mapping(observations) else (observations, info)

    def _flags(self, flags: Any) -> dict[str, bool]:
        if not _is_sequence(flags):
            return dict.fromkeys(self.agents, bool(flags))
        by_agent = self._by_agent(flags, "end flags from step()")
        return {agent: bool(by_agent[agent]) for agent in self.agents}

    def _infos(self, info: Any) -> dict[str, Any]:
        if _is_sequence(info):
            return self._by_agent(info, "infos")
        key = find_info_key(info)
        if key is None:
            return dict.fromkeys(self.possible_agents, info)
        masks = self._by_agent(info[key], f"masks in info[{key!r}]")
        return {agent: {**info, key: mask} for agent, mask in masks.items()}

    def _by_agent(self, values: Any, what: str) -> dict[str, Any]:
        try:
            return dict(zip(self.possible_agents, values, strict=True))
        except (TypeError, ValueError):
            raise MarlkitError(
                f"The environment must give {len(self.possible_agents)} {what}, one for each agent."
            ) from None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
