"""An environment with PyMARL's interface, as a PettingZoo parallel environment."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marlkit.envs.failures import convert_exceptions
from marlkit.envs.team_of_tuples import TeamOfTuples


def is_pymarl_env(env: Any) -> bool:
    """MAPPO's variant of that interface also has spaces, and returns observations from `step`."""
    has_getters = all(hasattr(env, name) for name in ("get_env_info", "get_obs", "get_state"))
    return has_getters and not hasattr(env, "action_space")


class PymarlAdapter(TeamOfTuples):
    """`step` returns `(reward, done, info)`, and getters give everything else."""

    def __init__(self, env: Any) -> None:
        with convert_exceptions("get_env_info", "before reset()"):
            sizes = env.get_env_info()
            count, feature_count = sizes["n_agents"], int(np.prod(sizes["obs_shape"]))
            observation_spaces = [spaces.Box(-np.inf, np.inf, (feature_count,))] * count
            action_spaces = [spaces.Discrete(sizes["n_actions"])] * count
            state_size = int(np.prod(sizes["state_shape"]))
        super().__init__(env, spaces.Tuple(observation_spaces), spaces.Tuple(action_spaces))
        self.metadata |= {"horizon": sizes.get("episode_limit"), "state_size": state_size}

    def state(self) -> Any:
        return self.env.get_state()

    def _reset_env(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        self._reset_convention.reset_env(self.env, seed, options)
        return list(map(np.ravel, self.env.get_obs())), {}

    def _step_env(self, action: Any) -> Any:
        result = self.env.step(list(action))
        observations = list(map(np.ravel, self.env.get_obs()))
        if len(result) == 5:
            # EPyMARL's step() follows Gymnasium.
            return observations, *result[1:]
        reward, done, info = result
        truncated = bool(done and info.get("episode_limit"))
        return observations, reward, done and not truncated, truncated, info
