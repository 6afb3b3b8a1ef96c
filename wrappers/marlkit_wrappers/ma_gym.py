"""The real ma-gym package as PettingZoo parallel environments."""

import importlib
import importlib.util
import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from marlkit import Count, EnvPlugin, MarlkitError, call_with_options, unknown_name
from marlkit_wrappers.grid.world import VIEWS
from marlkit_wrappers.option_types import check_option_types

INSTALL = "pip install gym==0.26.2 pillow six && pip install --no-deps ma-gym==0.0.14"
OPTION_TYPES: dict[str, Any] = {
    "grid_shape": tuple[Count, Count],
    **dict.fromkeys(("max_steps", "n_agents", "n_max", "n_opponents", "n_preys", "n_trees"), Count),
}


def _games() -> dict[str, tuple[str, str, dict[str, Any]]]:
    """By name: the module, the class and the arguments that ma-gym registers."""
    games: dict[str, tuple[str, str, dict[str, Any]]] = {}
    for version, view in VIEWS.items():
        games[f"Checkers-{version}"] = "checkers", "Checkers", view
        for agents in (2, 4):
            switch = {"n_agents": agents, "step_cost": -0.1, "clock": False} | view
            games[f"Switch{agents}-{version}"] = "switch", "Switch", switch
    for version in ("v0", "v1"):
        for cars in (4, 10):
            traffic = VIEWS[version] | {"n_max": cars}
            games[f"TrafficJunction{cars}-{version}"] = (
                "traffic_junction",
                "TrafficJunction",
                traffic,
            )
        games[f"Lumberjacks-{version}"] = "lumberjacks", "Lumberjacks", VIEWS[version]
    for side, agents in ((5, 2), (7, 4)):
        hunt = {"grid_shape": (side, side), "n_agents": agents, "n_preys": agents // 2}
        for number in range(4):
            still = {"prey_move_probs": [0, 0, 0, 0, 1]} if number >= 2 else {}
            arguments = hunt | still | {"full_observable": number % 2 == 1}
            name = f"PredatorPrey{side}x{side}-v{number}"
            games[name] = "predator_prey", "PredatorPrey", arguments
    games["Combat-v0"] = "combat", "Combat", {}
    return {f"ma-gym/{name}": game for name, game in sorted(games.items())}


GAMES = _games()


def real_env(name: str, **options: Any) -> Any:
    """The package's own environment object."""
    if name not in GAMES:
        raise unknown_name("environment", name, GAMES)
    module, game, arguments = GAMES[name]
    try:
        if "ma_gym" not in sys.modules and (spec := importlib.util.find_spec("ma_gym")):
            # The package's __init__ fails on any gym that still installs, so it is not run.
            sys.modules["ma_gym"] = importlib.util.module_from_spec(spec)
        make = getattr(importlib.import_module(f"ma_gym.envs.{module}"), game)
    except ModuleNotFoundError as error:
        raise MarlkitError(f"{name} needs the ma-gym package: {INSTALL}") from error
    options = check_option_types(make, options, OPTION_TYPES)
    try:
        return call_with_options(make, arguments | options)
    except (AssertionError, TypeError) as error:
        raise MarlkitError(f"Cannot make {name!r} with the options {options}: {error}") from error


class _NeverReached(int):
    """A time limit that `steps >= limit` never meets, though clocks still divide by it.

    ma-gym reports a time-out as done. With this as its limit, done means finished.
    """

    def __le__(self, steps: object) -> bool:
        return False


class MaGym(ParallelEnv[str, Any, Any]):
    def __init__(self, name: str, render_mode: str | None = None, **options: Any) -> None:
        self.env = env = real_env(name, **options)
        self.render_mode = render_mode
        self._limit = env._max_steps
        env._max_steps = _NeverReached(self._limit)
        self.metadata = {"name": name, "render_modes": ["rgb_array"], "horizon": self._limit}
        self.possible_agents, self.agents = [f"agent_{slot}" for slot in range(env.n_agents)], []
        self._slots = {agent: slot for slot, agent in enumerate(self.possible_agents)}
        self.action_spaces, self.observation_spaces = {}, {}
        for agent, slot in self._slots.items():
            actions, seen = env.action_space[slot].n, env.observation_space[slot]
            self.action_spaces[agent] = spaces.Discrete(actions)
            self.observation_spaces[agent] = spaces.Dict(
                observation=spaces.Box(seen.low, seen.high),
                action_mask=spaces.MultiBinary(actions),
            )
        self._is_traffic = hasattr(env, "_on_the_road")
        self._seed(None)

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._seed(seed)
        if self._is_traffic:
            # Waiting cars would show their routes from the episode before.
            self.env._agents_routes = [-1] * self.env.n_agents
        self.agents = list(self.possible_agents)
        return self._publish(self._call(self.env.reset))

    def step(self, actions: Mapping[str, int]) -> Any:
        # ma-gym wants an action from finished agents too, and ignores it.
        chosen = [int(actions[agent]) if agent in self.agents else 0 for agent in self._slots]
        features, earned, done, _ = self._call(self.env.step, chosen)
        observations, infos = self._publish(features)
        rewards = {agent: float(earned[self._slots[agent]]) for agent in self.agents}
        terminations = {agent: bool(done[self._slots[agent]]) for agent in self.agents}
        timed_out = self.env._step_count >= int(self._limit)
        truncations = {agent: timed_out and not terminations[agent] for agent in self.agents}
        self.agents = [a for a in self.agents if not (terminations[a] or truncations[a])]
        return observations, rewards, terminations, truncations, infos

    def render(self) -> Any:
        return None if self.render_mode is None else self.env.render(self.render_mode)

    def close(self) -> None:
        self.env.close()

    def _seed(self, seed: int | None) -> None:
        # Its own seed() calls functions that gym has dropped.
        self.env.np_random = np.random.RandomState(np.random.MT19937(seed))
        self._random = random.Random(seed)
        # Lumberjacks avoids the layout of its last episode, so that a seed would not repeat.
        self.env._Lumberjacks__init_pos = None

    def _call(self, method: Any, *arguments: Any) -> Any:
        """TrafficJunction draws from Python's global generator: lend it this copy's own."""
        if not self._is_traffic:
            return method(*arguments)
        names = vars(sys.modules[type(self.env).__module__])
        original, names["random"] = names["random"], self._random
        try:
            return method(*arguments)
        finally:
            names["random"] = original

    def _publish(self, features: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, infos = {}, {}
        for agent in self.agents:
            slot = self._slots[agent]
            mask = np.ones(self.env.action_space[slot].n, np.int8)
            if self._is_traffic:
                mask[0] = self.env._on_the_road[slot]
            seen = np.array(features[slot], np.float32)
            observations[agent] = {"observation": seen, "action_mask": mask}
            infos[agent] = {"action_mask": mask}
        return observations, infos


plugin = EnvPlugin(MaGym, tuple(GAMES))
