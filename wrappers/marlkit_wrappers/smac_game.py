"""Real StarCraft II, through oxwhirl/smac, as PettingZoo parallel environments."""

import importlib
import importlib.util
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pettingzoo import ParallelEnv

from marlkit import Block, Count, EnvPlugin, MarlkitError, call_with_options, checked, unknown_name
from marlkit_wrappers.option_types import check_option_types
from marlkit_wrappers.smac_blocks import Side, observation_blocks, state_blocks

INSTALL = (
    'pip install absl-py mpyq portpicker "protobuf<3.21" s2clientprotocol websocket-client && '
    "pip install --no-deps pysc2==4.0.0 git+https://github.com/oxwhirl/smac.git"
)
INSTALL_GAME = (
    "To install it: (1) unpack the Linux game from https://github.com/Blizzard/s2client-proto"
    "#downloads to ~/StarCraftII, or on Windows and macOS get it from Battle.net; (2) if it is "
    "anywhere else, set SC2PATH to its folder; (3) unpack https://github.com/oxwhirl/smac/releases"
    "/download/v0.1-beta1/SMAC_Maps.zip, and put the folder SMAC_Maps into the game's Maps."
)
NO_OP, STOP = 0, 1
START_ATTEMPTS = 3
UNIT_TYPES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "stalkers_and_zealots": (("stalker", "zealot"), ("zealot", "stalker")),
    "colossi_stalkers_zealots": (("colossus", "stalker", "zealot"),) * 2,
    "bane": (("baneling", "zergling"),) * 2,
    "MMM": (("marauder", "marine", "medivac"),) * 2,
}
"""By SMAC's map type, the order of the allies' one-hot entries and of the enemies'."""

Illegal = Literal["refuse", "stop"]
DIFFICULTIES = tuple("123456789A")
OPTION_TYPES: dict[str, Any] = {
    "game_version": str | None,
    "step_mul": Count | None,
    **dict.fromkeys(("replay_dir", "replay_prefix"), str | None),
    **dict.fromkeys(("window_size_x", "window_size_y"), Count),
}


class SmacGame(ParallelEnv[str, Any, Any]):
    """The game starts at the first `reset`, with that reset's seed.

    Args:
        name: "smac/MAP".
        illegal: Whether to "refuse" an action that the mask forbids, or to play "stop".
        reseed: Whether each later seed restarts the game. If not, the game's generator runs on.
        seed: For a game that starts from a `reset` without one.
        options: For `StarCraft2Env`.
    """

    def __init__(
        self,
        name: str,
        illegal: Illegal = "refuse",
        reseed: bool = False,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        self._illegal = checked("illegal", illegal, Illegal)
        self._reseed = checked("reseed", reseed, bool)
        self._seed = checked("seed", seed, int | None)
        # SMAC's renderer imports a part of pysc2 4.0.0 that fails from Python 3.11 on.
        self.render_mode = None
        self._make, maps = _import_smac(name)
        map_name = name.partition("/")[2]
        if map_name not in maps:
            raise unknown_name("environment", name, [f"smac/{each}" for each in maps])
        # Its only effect is a mark on time-outs, which tells them from a last-step win or loss.
        fixed = {"map_name": map_name, "continuing_episode": True}
        for option in fixed.keys() & options.keys():
            raise MarlkitError(f"{name} sets {option} itself.")
        if "difficulty" in options:
            # SMAC's levels are strings, and the command line reads 7 as a number.
            options["difficulty"] = str(options["difficulty"])
            if options["difficulty"] not in DIFFICULTIES:
                raise unknown_name("difficulty", options["difficulty"], DIFFICULTIES)
        self._options = check_option_types(self._make, options, OPTION_TYPES) | fixed
        idle = call_with_options(self._make, self._options)
        sizes = idle.get_env_info()
        self.metadata = {
            "name": name,
            "render_modes": [],
            "horizon": sizes["episode_limit"],
            "state_size": sizes["state_shape"],
            "shared_reward": True,
            "slow": True,
            "snapshots": False,
            **_blocks(idle, sizes),
        }
        self._slots = {f"agent_{slot}": slot for slot in range(sizes["n_agents"])}
        self.possible_agents, self.agents = list(self._slots), []
        self.action_spaces = {agent: spaces.Discrete(sizes["n_actions"]) for agent in self._slots}
        self.observation_spaces = {
            agent: spaces.Dict(
                observation=spaces.Box(-np.inf, np.inf, (sizes["obs_shape"],)),
                action_mask=spaces.MultiBinary(sizes["n_actions"]),
            )
            for agent in self._slots
        }
        self.state_space = spaces.Box(-np.inf, np.inf, (sizes["state_shape"],))
        self.game: Any = None
        """The running `StarCraft2Env`, if any."""
        # Until one of its episodes has ended, SMAC answers a reset by starting a second game
        # beside the first, and shrinks all later rewards.
        self._can_reset = False

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._seed = seed
        if not self._can_reset or (self._reseed and seed is not None):
            self.close()
        if not any(self._start_episode() for _ in range(START_ATTEMPTS)):
            raise MarlkitError(f"StarCraft II broke down {START_ATTEMPTS} times in one reset.")
        self._look()
        self.agents = list(self.possible_agents)
        return self._publish({})

    def step(self, actions: Mapping[str, int]) -> Any:
        if not self.agents:
            raise MarlkitError("No episode is running: call reset().")
        chosen = [
            self._legal(a, actions.get(a)) if a in self.agents else NO_OP for a in self._slots
        ]
        reward, over, info = self.game.step(chosen)
        if over and not info:
            warnings.warn("StarCraft II broke down. The episode has no outcome.", stacklevel=2)
            info, cut, self._can_reset = {"aborted": True}, True, False
        else:
            cut = info.pop("episode_limit", False)
            self._can_reset |= over
            self._look()
        observations, infos = self._publish(info)
        rewards = dict.fromkeys(self.agents, float(reward))
        dead = self._masks[:, NO_OP]
        terminations = {a: bool(dead[self._slots[a]] or (over and not cut)) for a in self.agents}
        truncations = {a: cut and not terminations[a] for a in self.agents}
        self.agents = [a for a in self.agents if not (over or terminations[a])]
        return observations, rewards, terminations, truncations, infos

    def state(self) -> NDArray[np.float32]:
        if self.game is None:
            raise MarlkitError("No episode has started: call reset().")
        return self._state.copy()

    def close(self) -> None:
        game, self.game, self.agents, self._can_reset = self.game, None, [], False
        if game is not None:
            game.close()

    def _start_episode(self) -> bool:
        """False after a protocol error, which SMAC hides, leaving its units stale or missing."""
        if self.game is None:
            # The game's seed has 32 bits.
            seed = None if self._seed is None else int(self._seed) % 2**32
            self.game = self._make(seed=seed, **self._options)
        try:
            self.game.reset()
        except Exception as error:
            if not self.game.force_restarts:
                self.close()
                cause = str(error).rstrip(".")
                raise MarlkitError(
                    f"StarCraft II did not start: {cause}. {INSTALL_GAME}"
                ) from error
        if self.game.force_restarts:
            self.close()
        return self.game is not None

    def _legal(self, agent: str, action: Any) -> int:
        legal = np.flatnonzero(self._masks[self._slots[agent]]).tolist()
        if action in legal:
            return int(action)
        if self._illegal == "stop" and action in range(self._masks.shape[1]):
            return STOP
        raise MarlkitError(f"Agent {agent!r} needs one of the actions {legal}, and got {action!r}.")

    def _look(self) -> None:
        self._features = np.array(self.game.get_obs(), np.float32)
        self._masks = np.array(self.game.get_avail_actions(), np.int8)
        self._state = np.array(self.game.get_state(), np.float32)

    def _publish(self, info: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, infos = {}, {}
        for agent in self.agents:
            slot = self._slots[agent]
            mask = {"action_mask": self._masks[slot].copy()}
            observations[agent] = {"observation": self._features[slot], **mask}
            infos[agent] = {**info, **mask}
        return observations, infos


def _blocks(game: Any, sizes: Mapping[str, int]) -> dict[str, tuple[Block, ...]]:
    """None for a map of unknown units, or where SMAC's options add or drop entries."""
    ours, theirs = UNIT_TYPES.get(game.map_type, ((), ())) if game.unit_type_bits else ((), ())
    allies = Side(sizes["n_agents"], bool(game.shield_bits_ally), ours)
    enemies = Side(game.n_enemies, bool(game.shield_bits_enemy), theirs)
    usual = {
        "blocks": (observation_blocks(allies, enemies, game.map_type == "MMM"), sizes["obs_shape"]),
        "state_blocks": (state_blocks(allies, enemies, sizes["n_actions"]), sizes["state_shape"]),
    }
    return {
        key: blocks
        for key, (blocks, size) in usual.items()
        if sum(block.width for block in blocks) == size
    }


def _import_smac(name: str) -> tuple[Any, Mapping[str, Any]]:
    """`StarCraft2Env`, and the maps by name."""
    try:
        maps = importlib.import_module("smac.env.starcraft2.maps.smac_maps")
        return importlib.import_module("smac.env").StarCraft2Env, maps.get_smac_map_registry()
    except (ImportError, TypeError) as error:
        found = importlib.util.find_spec("smac")
        # Any folder named smac counts as a package, but has no origin.
        if found is None or found.origin is None:
            advice = f"needs the SMAC package: {INSTALL}"
        elif not Path(found.origin).with_name("env").is_dir():
            advice = (
                "needs oxwhirl's smac, and the one installed is an unrelated package of that "
                f"name: pip uninstall smac && {INSTALL}"
            )
        else:
            # A newer protobuf raises a TypeError of many lines.
            cause = str(error).partition("\n")[0].rstrip(".")
            advice = f"cannot import SMAC ({cause}). Install the versions that work: {INSTALL}"
        raise MarlkitError(f"{name} {advice}") from error


plugin = EnvPlugin(SmacGame, ["smac/MAP"])
