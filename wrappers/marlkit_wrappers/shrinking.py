"""Smaller pictures, for environments whose own would fill the memory."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper
from PIL import Image

from marlkit import MarlkitError


class Shrunk(BaseParallelWrapper[Any, Any, Any]):
    """Averages squares of `factor` pixels a side. Unlike SuperSuit, it shrinks the state too."""

    def __init__(self, env: ParallelEnv[Any, Any, Any], factor: int) -> None:
        super().__init__(env)
        self._factor = factor
        seen = {agent: env.observation_space(agent) for agent in env.possible_agents}
        if not all(map(_is_picture, seen.values())):
            raise MarlkitError("shrink needs observations that are RGB pictures of type uint8.")
        self.observation_spaces = {agent: self._space(space) for agent, space in seen.items()}
        state_space = getattr(env, "state_space", None)
        self._shrinks_state = _is_picture(state_space)
        if self._shrinks_state:
            self.state_space = self._space(state_space)

    def observation_space(self, agent: Any) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = super().reset(seed=seed, options=options)
        return self._each(observations), infos

    def step(self, actions: dict[Any, Any]) -> Any:
        observations, *rest = super().step(actions)
        return self._each(observations), *rest

    def state(self) -> Any:
        return self._shrink(self.env.state()) if self._shrinks_state else self.env.state()

    def _each(self, pictures: dict[Any, Any]) -> dict[Any, Any]:
        return {agent: self._shrink(picture) for agent, picture in pictures.items()}

    def _shrink(self, picture: Any) -> Any:
        return np.array(Image.fromarray(picture).reduce(self._factor))

    def _space(self, space: Any) -> spaces.Box:
        return spaces.Box(0, 255, self._shrink(space.low).shape, np.uint8)


def _is_picture(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.shape[2:] == (3,) and space.dtype == np.uint8
