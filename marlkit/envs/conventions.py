"""The `reset`, `step`, space and mask conventions of other libraries and of older releases."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from marlkit.core.errors import MarlkitError
from marlkit.core.masks import MASK_KEY, find_info_key, index_by_agent, is_mapping
from marlkit.core.spaces import find_mask

ALL_AGENTS = "__all__"
"""RLlib's key for the end of the whole episode."""
TIME_LIMIT_KEY = "TimeLimit.truncated"
SEEDABLE_KEY = "seedable"
"""In the metadata. False if no method sets the seed."""
MASK_METHODS = (
    "action_masks",
    "action_mask",
    "get_action_masks",
    "get_action_mask",
    "valid_action_mask",
    "get_avail_actions",
    "get_avail_agent_actions",
)


def accepts_arguments(function: Any, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:
        # A compiled function may have no signature.
        return True
    return True


def get_unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def find_attribute(env: Any, name: str) -> Any:
    """An attribute of `env` or of what it wraps, which not all wrappers forward. Or None."""
    if isinstance(env, gymnasium.Env) and env.has_wrapper_attr(name):
        return env.get_wrapper_attr(name)
    return getattr(env, name, getattr(get_unwrapped(env), name, None))


@dataclass(frozen=True)
class ResetConvention:
    """How an environment takes its seed and options."""

    takes_seed: bool
    takes_options: bool
    needs_seed_method: bool

    @classmethod
    def detect(cls, env: Any) -> "ResetConvention":
        reset = env.reset
        # Old wrappers forward **kwargs to a reset() that may not take them.
        if not _declares_seed(reset) and accepts_arguments(reset, seed=0):
            reset = getattr(get_unwrapped(env), "reset", reset)
        takes_options = accepts_arguments(reset, seed=0, options=None)
        return cls(
            takes_options or accepts_arguments(reset, seed=0),
            takes_options,
            not _declares_seed(reset) and accepts_arguments(find_attribute(env, "seed"), 0),
        )

    def reset_env(self, env: Any, seed: int | None, options: dict[str, Any] | None = None) -> Any:
        if self.needs_seed_method and seed is not None:
            find_attribute(env, "seed")(seed)
        if self.takes_options:
            return env.reset(seed=seed, options=options)
        return env.reset(seed=seed) if self.takes_seed else env.reset()

    def build_metadata(self, env: Any) -> dict[str, Any]:
        """A copy of the metadata of `env`, which records it if the seed cannot be set."""
        metadata = dict(getattr(env, "metadata", None) or {})
        is_seedable = self.takes_seed or self.needs_seed_method
        return metadata if is_seedable else metadata | {SEEDABLE_KEY: False}


def _declares_seed(reset: Any) -> bool:
    """Whether `seed` is a named parameter. `**kwargs` may discard it."""
    with suppress(ValueError):
        return "seed" in inspect.signature(reset).parameters
    return False


def split_reset(result: Any) -> tuple[Any, Any]:
    """The observation and the info in what `reset` returned. Older ones return no info."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if is_pair and (result[1] is None or is_mapping(result[1])):
        return result[0], result[1] or {}
    return result, {}


def split_parallel_reset(result: Any) -> tuple[Any, Any]:
    """Like `split_reset`, for dicts by agent."""
    observations, infos = split_reset(result)
    if not is_mapping(observations):
        raise MarlkitError(
            "The environment's reset() must return (observations, infos), two dicts by agent, "
            f"and returned {type(observations).__name__} observations."
        )
    return observations, infos


def check_step_length(result: Any) -> None:
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise MarlkitError(
            "The environment's step() must return (observation, reward, terminated, truncated, "
            f"info) or (observation, reward, done, info), and returned {found}."
        )


def is_time_limit(info: Any) -> bool:
    return is_mapping(info) and bool(info.get(TIME_LIMIT_KEY))


def split_parallel_step(result: Any, agents: Iterable[Any]) -> tuple[Any, Any, Any, Any, Any]:
    """PettingZoo's five dicts by agent, from what `step` returned when `agents` had acted."""
    if type(result) is tuple and len(result) == 5:
        observations, rewards, terminations, truncations, infos = result
        is_standard = (
            type(observations) is type(terminations) is type(truncations) is type(infos) is dict
        )
        if (
            is_standard
            and isinstance(rewards, dict)
            and not (ALL_AGENTS in terminations or ALL_AGENTS in truncations)
        ):
            return result
    check_step_length(result)
    observations, rewards, *flags, infos = result
    infos = {} if infos is None else infos
    if not (is_mapping(observations) and is_mapping(infos)):
        raise MarlkitError("The environment's step() must return observations and infos as dicts.")
    if not is_mapping(rewards):
        # The team's reward must count once in the sum.
        rewards = {next(iter(agents)): rewards}
    terminations = _expand_flags(flags[0], observations, agents)
    if len(flags) == 2:
        truncations = _expand_flags(flags[1], observations, agents)
    else:
        truncations = {
            agent: done and (is_time_limit(infos) or is_time_limit(infos.get(agent)))
            for agent, done in terminations.items()
        }
        terminations = {a: done and not truncations[a] for a, done in terminations.items()}
    return observations, rewards, terminations, truncations, infos


def _expand_flags(flags: Any, observations: Mapping[Any, Any], agents: Iterable[Any]) -> Any:
    """By agent. A single flag, like `ALL_AGENTS`, applies to every agent."""
    if not is_mapping(flags):
        if isinstance(flags, list | tuple):
            raise MarlkitError("The environment's step() must return its end flags as dicts.")
        flags = {ALL_AGENTS: flags}
    elif ALL_AGENTS not in flags:
        return flags
    expanded = {agent: flag for agent, flag in flags.items() if agent != ALL_AGENTS}
    return expanded | dict.fromkeys(observations or agents, True) if flags[ALL_AGENTS] else expanded


def convert_space(space: Any) -> Any:
    """Gymnasium's equivalent of a space of the old gym package, or of a list or dict of spaces."""
    if isinstance(space, spaces.Space):
        return space
    if isinstance(space, Mapping):
        return spaces.Dict([(key, convert_space(member)) for key, member in space.items()])
    if isinstance(space, list | tuple):
        return spaces.Tuple(map(convert_space, space))
    names = (cls.__name__ for cls in type(space).__mro__ if cls.__module__.startswith("gym."))
    match next(names, None):
        case "Box":
            return spaces.Box(space.low, space.high, dtype=space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict" | "Tuple":
            return convert_space(space.spaces)
    raise MarlkitError(
        "The environment's observation_space and action_space must be Gymnasium spaces, set in "
        f"__init__() or reset(), and one is of type {type(space).__name__}."
    )


def has_space_method(env: Any, name: str) -> bool:
    """Whether `name` is a method, other than PettingZoo's default, which only warns."""
    method = getattr(env, name, None)
    defaults = getattr(ParallelEnv, name), getattr(AECEnv, name)
    return callable(method) and getattr(method, "__func__", None) not in defaults


def get_agent_space(env: Any, name: str, agent: Any) -> Any:
    """The "observation_space" or "action_space" of one of several agents."""
    if has_space_method(env, name):
        return convert_space(getattr(env, name)(agent))
    if callable(getter := getattr(env, f"get_{name}", None)):
        return convert_space(getter(agent))
    space = getattr(env, f"{name}s", None)
    space = getattr(env, name, None) if space is None else space
    # A space that has no entry for the agent is every agent's.
    return convert_space(space.get(agent, space) if isinstance(space, Mapping) else space)


@dataclass(frozen=True)
class MaskMethod:
    """A method that returns the action masks, such as sb3-contrib's `action_masks()`."""

    name: str
    takes_agent: bool

    @classmethod
    def detect(cls, env: Any) -> "MaskMethod | None":
        for name in MASK_METHODS:
            method = find_attribute(env, name)
            if accepts_arguments(method) or accepts_arguments(method, 0):
                return cls(name, takes_agent=not accepts_arguments(method))
        return None

    def add_masks(
        self,
        env: Any,
        agents: Iterable[Any],
        indices: Mapping[Any, int],
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> dict[Any, Any]:
        """A copy of `infos`, with a mask for each of `agents` that has published none.

        Args:
            env: The owner of the method.
            agents: Those that need a mask.
            indices: The index of each agent in the team.
            observations: By agent.
            infos: By agent.
        """
        agents = [
            agent
            for agent in agents
            if find_mask(observations.get(agent), None) is None
            and not find_info_key(infos.get(agent))
        ]
        masks = self._compute_masks(find_attribute(env, self.name), agents, indices)
        added = {a: {**(infos.get(a) or {}), MASK_KEY: masks[a]} for a in agents if a in masks}
        return {**infos, **added}

    def _compute_masks(
        self, method: Any, agents: list[Any], indices: Mapping[Any, int]
    ) -> Mapping[Any, Any]:
        if self.takes_agent or not agents:
            takes_index = self.name == "get_avail_agent_actions"
            return {agent: method(indices[agent] if takes_index else agent) for agent in agents}
        masks = method()
        # With one acting agent, a flat array is that agent's mask.
        is_flat = not is_mapping(masks) and np.ndim(masks[0]) == 0
        if len(agents) == 1 and not is_mapping(masks) and (is_flat or len(indices) == 1):
            return {agents[0]: masks}
        return index_by_agent(masks, indices, f"masks from {self.name}()")
