"""Any PettingZoo parallel environment as a TeamEnv."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pettingzoo import ParallelEnv

from marlkit.core.blocks import Blocks, width_of
from marlkit.core.env import ABORTED, Frame, SnapshotError, TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.masks import split_team_masks
from marlkit.core.options import checked
from marlkit.core.spaces import describe_agent, read_agent, read_state
from marlkit.core.spec import TeamSpec
from marlkit.envs.conventions import (
    SEEDABLE_KEY,
    convert_space,
    split_parallel_reset,
    split_parallel_step,
)
from marlkit.envs.failures import convert_exception, convert_exceptions
from marlkit.envs.floor import declared_floor
from marlkit.envs.keepers import Keeper

AnyParallelEnv = ParallelEnv[Any, Any, Any]
StateSize = int | Literal["probe"] | None

DEFAULT_STEP_LIMIT = 10_000
UNSEEDABLE = "The environment's reset() takes no seed"
WIN_KEYS = ("battle_won", "won")
_NUMBERS = (float, int)
_Limit = int | float | None


class PettingZooCopies(TeamEnv):
    """Steps `first`, and as many more from `factory` as a reset asks for, one after another."""

    def __init__(
        self,
        first: AnyParallelEnv,
        factory: Callable[[], AnyParallelEnv] | None = None,
        max_copies: int = 1,
        state_size: StateSize = "probe",
    ) -> None:
        self.envs, self._factory, self.max_copies = [first], factory, max_copies
        if not getattr(first, "possible_agents", None):
            raise MarlkitError("The environment must list its agents in `possible_agents`.")
        self._slots = {agent: slot for slot, agent in enumerate(first.possible_agents)}
        agents = tuple(
            describe_agent(str(agent), *_get_spaces(first, agent)) for agent in self._slots
        )
        metadata = getattr(first, "metadata", {})
        # vars(), because a wrapper forwards attributes, and may change the observations.
        if vars(first).get("state_joins_observations") and len({a.features for a in agents}) == 1:
            state_size = None
        elif state_size == "probe":
            state_size = metadata.get("state_size") or _state_size(first)
        self.own_state_size = state_size
        """None if the environment has no state, and the observations stand in."""
        # A wrapper may change what a cycle is, so only a limit in the metadata is enforced.
        self._declared_limit = checked('metadata["horizon"]', metadata.get("horizon"), _Limit)
        horizon = self._declared_limit or checked(
            "max_cycles", getattr(first.unwrapped, "max_cycles", None), _Limit
        )
        horizon = int(horizon) if horizon and 0 < horizon < math.inf else None
        self._limit = self._declared_limit or max(horizon or 0, DEFAULT_STEP_LIMIT)
        self.spec = TeamSpec(
            agents,
            len(agents) * max(a.features for a in agents) if state_size is None else state_size,
            horizon,
            shared_reward=bool(metadata.get("shared_reward")),
            blocks=_declared(metadata, "blocks", max(a.features for a in agents), first),
            state_blocks=_declared(metadata, "state_blocks", state_size, first),
        )
        self.least_reward = declared_floor(first)
        self.enforces_horizon = bool(self._declared_limit)
        self._steps = [0] * self.max_copies
        self._previous_states = np.zeros((0, self.spec.state_size), np.float32)
        self.keeper: Keeper | None = None
        """Takes the snapshots. `verify_snapshots` chooses it."""
        if metadata.get("snapshots") is False:
            self.snapshot_obstacle = f"{metadata.get('name', 'The environment')} has no snapshots"
        self.is_seedable = bool(metadata.get(SEEDABLE_KEY, True))
        if not self.is_seedable:
            self.snapshot_obstacle = f"{UNSEEDABLE}, so it has no snapshots"
            warnings.warn(f"{UNSEEDABLE}, so results are not reproducible.", stacklevel=2)

    def reset(self, seeds: NDArray[np.int64]) -> Frame:
        while self._factory is not None and len(self.envs) < len(seeds):
            made = self._factory()
            if any(made is env for env in self.envs):
                raise MarlkitError("The factory must build a new environment at every call.")
            self.envs.append(made)
        frame = Frame.blank(self.spec, len(seeds))
        for copy, seed in enumerate(seeds.tolist()):
            self._steps[copy] = 0
            try:
                self.begin(self.envs[copy], seed, frame, copy)
            except Exception as error:
                raise convert_exception(error, "reset", f"with seed={seed}")  # noqa: B904
        self._previous_states = frame.states.copy()
        if self.keeper:
            self.keeper.note_reset(seeds, frame)
        return frame

    def step(self, actions: NDArray[np.int64], copies: NDArray[np.int64]) -> Frame:
        if self.keeper and self.keeper.restored:
            with convert_exceptions("step", "after a restore"):
                return self.keeper.step(actions, copies)
        frame = Frame.blank(self.spec, len(copies))
        for row, (copy, chosen) in enumerate(zip(copies.tolist(), actions.tolist(), strict=True)):
            self._steps[copy] += 1
            try:
                has_state = self.advance(self.envs[copy], self._steps[copy], chosen, frame, row)
            except Exception as error:
                raise convert_exception(error, "step", f"at step {self._steps[copy]}")  # noqa: B904
            # A restored copy has no previous state, and no certificate reads the final one.
            if not has_state and not self.keeper:
                frame.states[row] = self._previous_states[copy]
        self._previous_states[copies] = frame.states
        if self.keeper:
            self.keeper.note_step(actions, copies, frame)
        return frame

    def snapshot(self, copies: NDArray[np.int64]) -> NDArray[Any]:
        return np.array([self._verified().snapshot(copy) for copy in copies.tolist()], object)

    def restore(self, snapshots: NDArray[Any]) -> Frame:
        return self._verified().restore(snapshots.tolist())

    def snapshot_keys(self, snapshots: NDArray[Any]) -> list[bytes]:
        return list(snapshots)

    def _verified(self) -> Keeper:
        if self.keeper is None:
            raise SnapshotError(self.snapshot_obstacle or "Call verify_snapshots first")
        return self.keeper

    def begin(self, env: AnyParallelEnv, seed: int, frame: Frame, row: int) -> None:
        """Reset `env`, and fill a blank row of `frame`."""
        observations, infos = split_parallel_reset(env.reset(seed=seed))
        if not getattr(env, "agents", None):
            raise MarlkitError("The environment has no agents after reset(): set `agents` there.")
        self._read_agents(frame, row, 0, env.agents, observations, infos)
        self._read_state(frame, row, env, 0)

    def advance(
        self, env: AnyParallelEnv, step: int, chosen: list[int], frame: Frame, row: int
    ) -> bool:
        """Play step number `step` in `env`, and fill a blank row of `frame`.

        Returns:
            False if the episode was truncated and `state()` could not give its final state.
        """
        agents, slots, has_state = self.spec.agents, self._slots, True
        acting = list(env.agents)
        actions = {
            agent: agents[slots[agent]].sent_action(chosen[slots[agent]]) for agent in acting
        }
        observations, rewards, terminations, truncations, infos = split_parallel_step(
            env.step(actions), acting
        )
        frame.rewards[row, 0] = self._team_reward(rewards, step)
        going_on = [a for a in env.agents if not (terminations.get(a) or truncations.get(a))]
        if going_on and step < self._limit:
            self._read_agents(frame, row, step, going_on, observations, infos)
            self._read_state(frame, row, env, step)
            return True
        if going_on and not self._declared_limit:
            warnings.warn(
                f"An episode was cut at {self._limit} steps. Set the environment's "
                "metadata['horizon'] for another time limit.",
                stacklevel=2,
            )
        timed_out = [a for a in slots if truncations.get(a) and not terminations.get(a)]
        if going_on or timed_out:
            frame.truncated[row] = True
            self._read_agents(frame, row, step, going_on + timed_out, observations, infos)
            has_state = self._read_final_state(frame, row, env, step, acting)
        else:
            frame.terminated[row] = True
        holders = [info for info in (infos, *infos.values()) if isinstance(info, Mapping)]
        verdicts = [info[key] for info in holders for key in WIN_KEYS if key in info]
        if frame.truncated[row] and any(info.get("aborted") for info in holders):
            frame.won[row] = ABORTED
        elif verdicts:
            frame.won[row] = any(verdicts)
        return has_state

    def _team_reward(self, rewards: Mapping[Any, Any], step: int) -> float:
        earned = {agent: reward for agent, reward in rewards.items() if agent in self._slots}
        for agent, reward in earned.items():
            try:
                is_number = isinstance(reward, _NUMBERS)
                earned[agent] = float(reward if is_number else np.asarray(reward).item())
            except (TypeError, ValueError):
                earned[agent] = math.nan
            if not math.isfinite(earned[agent]):
                shape = np.shape(reward)
                cause = "is not a finite number"
                if math.prod(shape) != 1:
                    cause = f"is a vector of shape {shape}. step() must return a scalar for it"
                raise MarlkitError(f"The reward of agent {str(agent)!r} at step {step} {cause}.")
        return self.spec.team_reward(earned)

    def _read_agents(
        self,
        frame: Frame,
        row: int,
        step: int,
        agents: list[Any],
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> None:
        infos = split_team_masks(infos, self._slots)
        for agent in agents:
            slot = self._slots.get(agent)
            if slot is None or agent not in observations:
                lacks = "entry in `possible_agents`" if slot is None else "observation"
                raise MarlkitError(
                    f"Agent {str(agent)!r} has no {lacks} at step {step}, after "
                    f"{'step' if step else 'reset'}()."
                )
            rows = frame.features[row, slot], frame.masks[row, slot]
            read_agent(self.spec.agents[slot], observations[agent], infos.get(agent), *rows, step)

    def _read_state(self, frame: Frame, row: int, env: AnyParallelEnv, step: int) -> None:
        if self.own_state_size is not None:
            frame.states[row] = read_state(env.state(), self.spec.state_size, step)
        else:
            frame.states[row] = frame.features[row].reshape(-1)

    def _read_final_state(
        self, frame: Frame, row: int, env: AnyParallelEnv, step: int, acting: list[Any]
    ) -> bool:
        """Many `state()` methods iterate over `agents`, which a truncation has emptied."""
        if self.own_state_size is None:
            self._read_state(frame, row, env, step)
            return True
        state, attributes = self._try_state(env), getattr(env.unwrapped, "__dict__", {})
        if state is None and "agents" in attributes:
            remaining, attributes["agents"] = attributes["agents"], acting
            state = self._try_state(env)
            attributes["agents"] = remaining
        if state is not None:
            frame.states[row] = read_state(state, self.spec.state_size, step)
        return state is not None

    def _try_state(self, env: AnyParallelEnv) -> Any:
        """The state, or None if `state()` raises or returns another size."""
        with suppress(Exception):
            state = env.state()
            return state if np.size(state) == self.spec.state_size else None
        return None

    def close(self) -> None:
        """Close the copies that were made here, which `first` was not."""
        with ExitStack() as stack:
            for env in self.envs[1:]:
                stack.callback(env.close)


def _declared(
    metadata: Mapping[str, Any], key: str, width: int | None, env: AnyParallelEnv
) -> Blocks:
    blocks: Blocks = checked(key, metadata.get(key, ()), Blocks)
    # A wrapper inherits the metadata, though it may have stacked or cut the features.
    return () if env is not env.unwrapped and width_of(blocks) != width else blocks


def _get_spaces(env: AnyParallelEnv, agent: Any) -> Iterator[Any]:
    for name in ("observation_space", "action_space"):
        with convert_exceptions(name, f"for agent {agent!r}, even after reset()"):
            space = convert_space(getattr(env, name)(agent))
        yield space


def _state_size(env: AnyParallelEnv) -> int | None:
    """None unless `state()` gives an array, as PettingZoo says that it should."""
    with convert_exceptions("reset", "with seed=0"):
        env.reset(seed=0)
    # Some, such as PettingZoo's rock-paper-scissors, hide the method behind an attribute.
    if not callable(getattr(env.unwrapped, "state", None)):
        return None
    with convert_exceptions("state", "at step 0"):
        try:
            state: object = env.state()
        except NotImplementedError:
            return None
        except AttributeError as error:
            # PettingZoo's default reads the metadata, for the message of its NotImplementedError.
            if error.name != "metadata":
                raise
            return None
        return None if state is None or isinstance(state, Mapping) else np.asarray(state).size
