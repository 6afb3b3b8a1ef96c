"""An AEC environment whose agents take turns, as a parallel one in which the others are absent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from marlkit.core.masks import MASK_KEY
from marlkit.envs.conventions import convert_space


class Turns(turn_based_aec_to_parallel_wrapper[Any, Any, Any]):
    """PettingZoo's converter drops the actions of those who wait, so they get an empty mask."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = super().reset(seed, options)  # type: ignore[no-untyped-call]
        self._mask_the_waiting(observations, infos)
        return observations, infos

    def step(self, actions: dict[Any, Any]) -> Any:
        observations, *outcome, infos = super().step(actions)  # type: ignore[no-untyped-call]
        if self.agents:
            # The converter reads the infos before it removes finished agents, which ends turns.
            selected = self.aec_env.agent_selection
            infos[selected] = {**infos.get(selected, {}), **self.aec_env.infos[selected]}
        self._mask_the_waiting(observations, infos)
        return observations, *outcome, infos

    def _mask_the_waiting(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> None:
        for agent, seen in observations.items():
            if agent != self.aec_env.agent_selection:
                mask = {MASK_KEY: _empty_mask(convert_space(self.aec_env.action_space(agent)))}
                infos[agent] = {**infos.get(agent, {}), **mask}
                if isinstance(seen, Mapping) and MASK_KEY in seen:
                    observations[agent] = {**seen, **mask}


def _empty_mask(space: Any) -> Any:
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(_empty_mask(space[index]) for index in range(len(space.nvec)))
    return np.zeros(space.n, np.int8) if isinstance(space, spaces.Discrete) else None
