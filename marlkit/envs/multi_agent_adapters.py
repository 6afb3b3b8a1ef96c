"""Multi-agent environments that depart from PettingZoo's API, adapted to it."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from marlkit.core.errors import MarlkitError
from marlkit.envs.conventions import (
    MaskMethod,
    ResetConvention,
    get_agent_space,
    get_unwrapped,
    split_parallel_reset,
    split_parallel_step,
)


def is_rllib_env(env: Any) -> bool:
    return hasattr(get_unwrapped(env), "get_agent_ids")


def list_possible_agents(env: Any) -> list[Any]:
    """The agents that `env` declares, in an order that is the same in every process."""
    # RLlib derives `possible_agents` from this set, in hash order.
    agents = getattr(env, "_agent_ids", None) or getattr(env, "possible_agents", None)
    for name in ("action_spaces", "action_space"):
        if not agents and isinstance(by_agent := getattr(env, name, None), Mapping):
            agents = list(by_agent)
    return sorted(agents, key=str) if isinstance(agents, set) else list(agents or ())


class _Adapter:
    """Supplies the members that `env` lacks, and forwards the others."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._reset_convention = ResetConvention.detect(env)
        self._mask_method = MaskMethod.detect(env)
        self.metadata = self._reset_convention.build_metadata(env)
        self.render_mode = getattr(env, "render_mode", None)
        self.possible_agents = list_possible_agents(env) or list(getattr(env, "agents", ()))
        self._indices = {agent: index for index, agent in enumerate(self.possible_agents)}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    @property
    def unwrapped(self) -> Any:
        return get_unwrapped(self.env)

    def observation_space(self, agent: Any) -> Any:
        return get_agent_space(self.env, "observation_space", agent)

    def action_space(self, agent: Any) -> Any:
        return get_agent_space(self.env, "action_space", agent)

    def state(self) -> Any:
        if not callable(getattr(self.env, "state", None)):
            raise NotImplementedError("The environment has no state().")
        return self.env.state()

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class ParallelAdapter(_Adapter, ParallelEnv[Any, Any, Any]):
    """For dicts by agent, as in RLlib. An agent acts when it has an observation."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.agents = []
        self._finished: list[Any] = []

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self._reset_convention.reset_env(self.env, seed, options)
        observations, infos = split_parallel_reset(result)
        self.agents, self._finished = self._filter_listed(observations), []
        return observations, self._add_masks(self.agents, observations, infos)

    def step(self, actions: dict[Any, Any]) -> Any:
        result = self.env.step(actions)
        observations, rewards, terminations, truncations, infos = split_parallel_step(
            result, actions
        )
        remaining = [a for a in observations if a not in self._finished and not terminations.get(a)]
        ended = (a for flags in (terminations, truncations) for a, flag in flags.items() if flag)
        self._finished += [agent for agent in ended if agent not in self._finished]
        self.agents = self._filter_listed(a for a in remaining if a not in self._finished)
        if not observations and self._filter_listed(a for a in actions if a not in self._finished):
            raise MarlkitError("The environment's step() gave no observation and no end flag.")
        infos = self._add_masks(remaining, observations, infos)
        return observations, rewards, terminations, truncations, infos

    def _filter_listed(self, agents: Iterable[Any]) -> list[Any]:
        """Without those that `env.agents` has dropped. RLlib's classes need not maintain it."""
        listed = None if is_rllib_env(self.env) else getattr(self.env, "agents", None)
        # An attribute of that name may also hold the environment's own agent objects.
        if isinstance(listed, list) and all(
            isinstance(agent, Hashable) and agent in self._indices for agent in listed
        ):
            return [agent for agent in agents if agent in listed]
        return list(agents)

    def _add_masks(self, agents: list[Any], observations: Any, infos: Any) -> Any:
        if self._mask_method is None:
            return infos
        return self._mask_method.add_masks(self.env, agents, self._indices, observations, infos)


class AecAdapter(_Adapter, AECEnv[Any, Any, Any]):
    """For PettingZoo's converters, which read the other attributes of `env` through it."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._reset_convention.reset_env(self.env, seed, options)

    def step(self, action: Any) -> None:
        self.env.step(action)

    def observe(self, agent: Any) -> Any:
        return self.env.observe(agent)

    def last(self, observe: bool = True) -> Any:
        """The converters discard this result, so `env` need not accumulate its rewards."""
        return None, 0.0, False, False, {}

    def __getattr__(self, name: str) -> Any:
        # Before PettingZoo 1.22, `dones` was the only end flag.
        if name in ("terminations", "truncations") and not hasattr(self.env, name):
            return {a: done and name == "terminations" for a, done in self.env.dones.items()}
        return self._build_infos() if name == "infos" else super().__getattr__(name)

    def _build_infos(self) -> Any:
        infos = getattr(self.env, "infos", None) or {agent: {} for agent in self.agents}
        if self._mask_method is None:
            return infos
        is_parallel = self.metadata.get("is_parallelizable")
        agents = [a for a in self.agents if is_parallel or a == self.agent_selection]
        observations = {a: self.observe(a) for a in agents if not self.terminations[a]}
        return self._mask_method.add_masks(
            self.env, observations, self._indices, observations, infos
        )
