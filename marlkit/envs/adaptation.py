"""Which interface an environment has, and the adapter that makes it a PettingZoo parallel one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel

from marlkit.core.errors import MarlkitError
from marlkit.core.registry import ENVIRONMENTS, load_plugin
from marlkit.envs.conventions import (
    MaskMethod,
    ResetConvention,
    accepts_arguments,
    convert_space,
    get_agent_space,
    has_space_method,
)
from marlkit.envs.copies import AnyParallelEnv
from marlkit.envs.face import PettingZooFace
from marlkit.envs.failures import convert_exceptions
from marlkit.envs.multi_agent_adapters import (
    AecAdapter,
    ParallelAdapter,
    is_rllib_env,
    list_possible_agents,
)
from marlkit.envs.pymarl_adapter import PymarlAdapter, is_pymarl_env
from marlkit.envs.team_of_one import TeamOfOne
from marlkit.envs.team_of_tuples import TeamOfTuples, has_tuples
from marlkit.envs.turns import Turns

_SPACE_NAMES = ("observation_space", "action_space")


def as_parallel(env: Any) -> AnyParallelEnv:
    """`env` itself if it follows PettingZoo's parallel API, or else an adapter around it.

    An environment that sets its agents or spaces only in `reset` is reset once, with seed 0.
    """
    if type(env) is PettingZooFace or _is_adapted(env):
        adapted: AnyParallelEnv = env
        return adapted
    for method in ("reset", "step"):
        if not callable(getattr(env, method, None)):
            raise MarlkitError(
                "An environment is a name, a factory, or an object with reset() and step(); "
                f"this is a {type(env).__name__}, which has no {method}()."
            )
    if is_pymarl_env(env):
        return PymarlAdapter(env)
    # Without a base class, `agent_selection` identifies the AEC API, and `reset` may set it.
    may_be_aec = hasattr(env, "observe") and not isinstance(env, ParallelEnv | gymnasium.Env)
    if not _has_spaces(env) or (may_be_aec and not isinstance(env, AECEnv)):
        with convert_exceptions("reset", "with seed=0"):
            ResetConvention.detect(env).reset_env(env, 0)
    if not _is_multi_agent(env):
        return _adapt_gymnasium(env)
    if isinstance(env, AECEnv) or (may_be_aec and hasattr(env, "agent_selection")):
        aec = AecAdapter(env)
        return aec_to_parallel(aec) if aec.metadata.get("is_parallelizable") else Turns(aec)
    return env if _is_standard(env) else ParallelAdapter(env)


def _is_adapted(env: Any) -> bool:
    is_converted = isinstance(getattr(env, "__dict__", {}).get("aec_env"), AecAdapter)
    return is_converted or isinstance(env, ParallelAdapter | TeamOfOne)


def _is_multi_agent(env: Any) -> bool:
    """Whether its observations and actions belong to named agents."""
    observation_space, action_space = (getattr(env, name, None) for name in _SPACE_NAMES)
    if isinstance(env, ParallelEnv) or callable(action_space) or is_rllib_env(env):
        return True
    if action_space is None:
        return hasattr(env, "action_spaces") or hasattr(env, "possible_agents")
    if isinstance(action_space, Mapping) and isinstance(observation_space, Mapping):
        return set(action_space) == set(observation_space)
    # A Gymnasium wrapper of a PettingZoo environment may keep `possible_agents`.
    is_gymnasium = isinstance(env, gymnasium.Env) or isinstance(action_space, Sequence)
    return not is_gymnasium and hasattr(env, "possible_agents")


def _has_spaces(env: Any) -> bool:
    with suppress(Exception):
        if not _is_multi_agent(env):
            return len([convert_space(getattr(env, name)) for name in _SPACE_NAMES]) > 0
        agents = list_possible_agents(env)
        return len([get_agent_space(env, name, a) for a in agents for name in _SPACE_NAMES]) > 0
    return False


def _is_standard(env: Any) -> bool:
    """Whether it needs no adapter, given that `PettingZooCopies` converts return values."""
    return (
        isinstance(env, ParallelEnv)
        and bool(getattr(env, "possible_agents", None))
        and all(has_space_method(env, name) for name in _SPACE_NAMES)
        and accepts_arguments(env.reset, seed=0)
        and not ResetConvention.detect(env).needs_seed_method
        and MaskMethod.detect(env) is None
    )


def _adapt_gymnasium(env: Any) -> AnyParallelEnv:
    observation_space, action_space = (convert_space(getattr(env, n, None)) for n in _SPACE_NAMES)
    if not has_tuples(observation_space, action_space):
        return TeamOfOne(env, observation_space, action_space)
    if isinstance(env, gymnasium.Env):
        env = load_plugin(ENVIRONMENTS, "gymnasium").mend(env)
    return TeamOfTuples(env, observation_space, action_space)
