"""Other packages' environments, mended where a time-out or a seed does not mean what it should."""

from typing import Any

import gymnasium
from pettingzoo.utils.wrappers import BaseParallelWrapper

Env = gymnasium.Env[Any, Any]


class _TimeOuts(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Declares the time limit, and makes it a truncation where the game calls it a termination."""

    def __init__(self, env: Env, horizon: int | None) -> None:
        super().__init__(env)
        self.game: Any = env.unwrapped
        self.metadata = {"horizon": horizon and int(horizon), **env.metadata}

    def only_timed_out(self) -> bool:
        raise NotImplementedError

    def step(self, action: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(action)
        if self.only_timed_out():
            terminated, truncated = False, True
        return observations, rewards, terminated, truncated, info


class Foraging(_TimeOuts):
    def __init__(self, env: Env) -> None:
        super().__init__(env, vars(env.unwrapped)["_max_episode_steps"])

    def only_timed_out(self) -> bool:
        return bool(self.game.game_over and self.game.field.any())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        # Players do not spawn where anyone stood at the end of the episode before.
        for player in self.game.players:
            player.position = None
        return self.env.reset(seed=seed, options=options)


class Warehouse(_TimeOuts):
    def __init__(self, env: Env) -> None:
        super().__init__(env, vars(env.unwrapped)["max_steps"])

    def only_timed_out(self) -> bool:
        game = self.game
        stalled = (
            game.max_inactivity_steps and game._cur_inactive_steps >= game.max_inactivity_steps
        )
        return bool(game.max_steps and game._cur_steps >= game.max_steps and not stalled)


class Zombies(BaseParallelWrapper[Any, Any, Any]):
    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        # The game lets the wait for the next zombie run on from the episode before.
        vars(self.unwrapped)["zombie_spawn_interval"].reset()
        return super().reset(seed=seed, options=options)


_WRAPPERS: dict[str, type[Foraging | Warehouse]] = {
    "lbforaging.foraging.environment": Foraging,
    "rware.warehouse": Warehouse,
}


def mended(env: Env) -> Env:
    for kind in type(env.unwrapped).__mro__:
        if kind.__module__ in _WRAPPERS:
            return _WRAPPERS[kind.__module__](env)
    return env
