"""A TeamEnv as a PettingZoo parallel environment: a batch of one."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pettingzoo import ParallelEnv

from marlkit.core.env import FIRST_COPY, NO_ACTION, UNDECIDED, Frame, TeamEnv
from marlkit.core.errors import MarlkitError, unknown_name
from marlkit.core.masks import MASK_KEY
from marlkit.core.spaces import OBSERVATION_KEY

Observations = dict[str, dict[str, NDArray[Any]]]
Infos = dict[str, dict[str, Any]]


class PettingZooFace(ParallelEnv[str, Any, Any]):
    """marlkit's own functions look behind the face, and run `build()` in batch.

    An agent is in `agents` while it has a legal action. `bounds` holds for every feature
    and for the state. The last mask of an agent that has left allows `idle_action`, if given.
    """

    def __init__(
        self,
        build: Callable[[], TeamEnv],
        name: str,
        *,
        bounds: tuple[float, float] = (-np.inf, np.inf),
        idle_action: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise unknown_name("render_mode", str(render_mode), ["rgb_array"])
        self.build, self.team = build, build()
        spec = self.team.spec
        self.render_mode, self._idle_action = render_mode, idle_action
        self.metadata = {
            "name": name,
            "render_modes": ["rgb_array"],
            "horizon": spec.horizon,
            "shared_reward": spec.shared_reward,
            "least_reward": self.team.least_reward,
            "blocks": spec.blocks,
            "state_blocks": spec.state_blocks,
        }
        self.possible_agents, self.agents = list(spec.names), []
        self._slots = {name: slot for slot, name in enumerate(spec.names)}
        self.action_spaces = {agent.name: spaces.Discrete(agent.actions) for agent in spec.agents}
        self.observation_spaces = {
            agent.name: spaces.Dict(
                {
                    OBSERVATION_KEY: spaces.Box(*bounds, (agent.features,)),
                    MASK_KEY: spaces.MultiBinary(agent.actions),
                }
            )
            for agent in spec.agents
        }
        self.state_space = spaces.Box(*bounds, (spec.state_size,))
        self._next_seeds = np.random.default_rng()
        self._frame: Frame | None = None

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, Infos]:
        if seed is None:
            seed = int(self._next_seeds.integers(1 << 31))
        else:
            self._next_seeds = np.random.default_rng(seed)
        return self._begin(self.team.reset(np.array([seed], np.int64)))

    def snapshot(self) -> NDArray[Any]:
        self._current()
        return self.team.snapshot(FIRST_COPY)

    def restore(self, snapshot: NDArray[Any]) -> tuple[Observations, Infos]:
        """Go back to a snapshot. It returns what `reset` does."""
        return self._begin(self.team.restore(snapshot))

    def step(
        self, actions: Mapping[str, int]
    ) -> tuple[Observations, dict[str, float], dict[str, bool], dict[str, bool], Infos]:
        if not self.agents:
            raise MarlkitError("No episode is running: call reset().")
        chosen = np.full((1, len(self._slots)), NO_ACTION)
        for agent in self.agents:
            if actions.get(agent) not in range(self.team.spec.agents[self._slots[agent]].actions):
                raise MarlkitError(
                    f"Agent {agent!r} needs an action in {self.action_spaces[agent]}, "
                    f"and got {actions.get(agent)!r}."
                )
            chosen[0, self._slots[agent]] = actions[agent]
        frame = self.team.step(chosen, FIRST_COPY)
        before, present = self.agents, self._enter(frame)
        slots = {a: slot for a, slot in self._slots.items() if a in before or a in present}
        shares = frame.rewards[0].tolist()
        shared = self.team.spec.shared_reward
        rewards = {agent: sum(shares) if shared else shares[slot] for agent, slot in slots.items()}
        terminations = {a: bool(frame.terminated[0]) or a not in present for a in slots}
        truncations = {a: bool(frame.truncated[0]) and not terminations[a] for a in slots}
        observations, infos = self._publish(list(slots))
        return observations, rewards, terminations, truncations, infos

    def state(self) -> NDArray[np.float32]:
        return self._current().states.reshape(-1).copy()

    def render(self) -> NDArray[np.uint8] | None:
        self._current()
        return None if self.render_mode is None else self.team.render(0)

    def close(self) -> None:
        self.team.close()

    def _current(self) -> Frame:
        if self._frame is None:
            raise MarlkitError("No episode has started: call reset().")
        return self._frame

    def _begin(self, frame: Frame) -> tuple[Observations, Infos]:
        self._enter(frame)
        return self._publish(self.agents)

    def _enter(self, frame: Frame) -> list[str]:
        """Make `frame` the current one, and return the agents that are present in it."""
        has_action = frame.masks[0].any(-1).tolist()
        present = [agent for agent, slot in self._slots.items() if has_action[slot]]
        self._frame = frame
        self.agents = [] if frame.terminated[0] or frame.truncated[0] else present
        return present

    def _publish(self, agents: list[str]) -> tuple[Observations, Infos]:
        frame = self._current()
        outcome = {} if frame.won[0] == UNDECIDED else {"won": bool(frame.won[0])}
        outcome |= self.team.info(0)
        observations: Observations = {}
        infos: Infos = {}
        for name in agents:
            slot = self._slots[name]
            agent = self.team.spec.agents[slot]
            mask = frame.masks[0, slot, : agent.actions].astype(np.int8)
            if self._idle_action is not None and not mask.any():
                mask[self._idle_action] = 1
            features = frame.features[0, slot, : agent.features]
            observations[name] = {OBSERVATION_KEY: features, MASK_KEY: mask}
            infos[name] = {MASK_KEY: mask, **outcome}
        return observations, infos
