"""The least team reward of a step, as a third-party environment declares it."""

from collections.abc import Mapping
from typing import Any

from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from pettingzoo.utils.conversions import aec_to_parallel_wrapper
from pettingzoo.utils.wrappers import AssertOutOfBoundsWrapper, OrderEnforcingWrapper

from marlkit.core.options import Finite, checked
from marlkit.envs.face import PettingZooFace
from marlkit.envs.multi_agent_adapters import AecAdapter, ParallelAdapter
from marlkit.envs.team_of_one import TeamOfOne
from marlkit.envs.team_of_tuples import TeamOfTuples
from marlkit.envs.turns import Turns

KEY = "least_reward"
_KEEP_REWARDS = (
    AecAdapter,
    ParallelAdapter,
    TeamOfOne,
    TeamOfTuples,
    Turns,
    OrderEnforcing,
    PassiveEnvChecker,
    TimeLimit,
    aec_to_parallel_wrapper,
    AssertOutOfBoundsWrapper,
    OrderEnforcingWrapper,
)


def declared_floor(env: Any) -> float | None:
    """None if `env` only inherits its floor, from an environment whose rewards it may change."""
    floor = _floor_of(env)
    if floor is None:
        return None
    # By identity, which survives a copy of the metadata but not a declaration of one's own.
    if isinstance(env, PettingZooFace) and floor is env.team.least_reward:
        return floor if type(env) is PettingZooFace else None
    for inner in vars(env).values():
        if inner is not env and _floor_of(inner) is floor:
            return declared_floor(inner) if type(env) in _KEEP_REWARDS else None
    return float(checked(f"metadata[{KEY!r}]", floor, Finite))


def _floor_of(env: Any) -> Any:
    metadata = getattr(env, "metadata", None)
    return metadata.get(KEY) if isinstance(metadata, Mapping) else None
