"""A Gymnasium environment as a PettingZoo parallel environment with one agent."""

from typing import Any

import gymnasium
from pettingzoo import ParallelEnv

from marlkit.envs.conventions import (
    MaskMethod,
    ResetConvention,
    check_step_length,
    is_time_limit,
    split_reset,
)

AGENT = "agent_0"


class TeamOfOne(ParallelEnv[str, Any, Any]):
    """`env` needs no base class, and may follow the conventions of the old gym package."""

    def __init__(self, env: Any, observation_space: Any, action_space: Any) -> None:
        self.env = env
        self._reset_convention = ResetConvention.detect(env)
        self._mask_method = MaskMethod.detect(env)
        self.observation_spaces = self._split_space(observation_space)
        self.action_spaces = self._split_space(action_space)
        self.possible_agents, self.agents = list(self.action_spaces), []
        self._indices = {agent: index for index, agent in enumerate(self.possible_agents)}
        self.render_mode = getattr(env, "render_mode", None)
        self.metadata = self._reset_convention.build_metadata(env)
        spec: Any = getattr(env, "spec", None)
        if hasattr(spec, "max_episode_steps"):
            limits = filter(None, (spec.max_episode_steps, self.metadata.get("horizon")))
            self.metadata |= {"name": spec.id, "horizon": min(limits, default=None)}

    def observation_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        observation, info = self._reset_env(seed, options)
        self.agents, observations = [AGENT], {AGENT: observation}
        return observations, self._add_masks(self.agents, observations, {AGENT: info})

    def step(self, actions: dict[str, Any]) -> Any:
        observation, reward, terminated, truncated, info = self._step_env(actions[AGENT])
        observations, infos = {AGENT: observation}, {AGENT: info}
        if not terminated:
            infos = self._add_masks(self.agents, observations, infos)
        if terminated or truncated:
            self.agents = []
        return observations, {AGENT: reward}, {AGENT: terminated}, {AGENT: truncated}, infos

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _split_space(self, space: Any) -> dict[str, Any]:
        return {AGENT: space}

    def _reset_env(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        return split_reset(self._reset_convention.reset_env(self.env, seed, options))

    def _step_env(self, action: Any) -> Any:
        result = self.env.step(action)
        check_step_length(result)
        if len(result) == 5:
            return result
        observation, reward, done, info = result
        flags = (False, done) if is_time_limit(info) else (done, False)
        return observation, reward, *flags, info

    def _add_masks(self, agents: list[str], observations: Any, infos: Any) -> Any:
        method = self._mask_method
        # With one agent, an argument is not an agent: Taxi's action_mask() takes a state.
        if method is None or (method.takes_agent and len(self._indices) == 1):
            return infos
        return method.add_masks(self.env, agents, self._indices, observations, infos)
