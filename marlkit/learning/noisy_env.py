"""An environment whose observations are noisy, to learn in."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marlkit.core.algorithm import OnlineConfig
from marlkit.core.env import Frame, TeamEnv
from marlkit.core.normals import standard_normal


class NoisyEnv(TeamEnv):
    """What is recorded is what the actor saw, as on-policy learning needs."""

    def __init__(
        self, env: TeamEnv, config: OnlineConfig, rng: np.random.Generator, *, on_state: bool
    ) -> None:
        self.spec, self.max_copies, self.processes = env.spec, env.max_copies, env.processes
        self._env, self._config, self._rng = env, config, rng
        self._reach: dict[str, ArrayLike] = {
            "features": env.spec.is_real_feature,
            "states": on_state,
        }
        self._held: dict[str, NDArray[np.float32]] = {}

    def reset(self, seeds: NDArray[np.int64]) -> Frame:
        frame = self._env.reset(seeds)
        self._held = {n: self._noise(frame, n, self._config.held_noise) for n in self._reach}
        return self._noisy(frame, np.arange(len(seeds)))

    def step(self, actions: NDArray[np.int64], copies: NDArray[np.int64]) -> Frame:
        return self._noisy(self._env.step(actions, copies), copies)

    def _noisy(self, frame: Frame, copies: NDArray[np.int64]) -> Frame:
        noisy = {
            name: getattr(frame, name) + held[copies] + self._noise(frame, name, self._config.noise)
            for name, held in self._held.items()
        }
        return replace(frame, **noisy)

    def _noise(self, frame: Frame, name: str, sigma: float) -> NDArray[np.float32]:
        like: NDArray[np.float32] = getattr(frame, name)
        noise = sigma * standard_normal(like.size, self._rng).reshape(like.shape)
        return np.where(self._reach[name], noise, np.float32(0))
