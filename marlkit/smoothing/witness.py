"""A path through an environment that anyone can play again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.actions import is_legal
from marlkit.core.env import ABORTED, FIRST_COPY, NO_ACTION, Frame, TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation
from marlkit.core.results import Result
from marlkit.core.spec import TeamSpec
from marlkit.envs.opening import EnvLike, open_env


@dataclass(frozen=True)
class Witness(Result):
    """The worst path that a search could not rule out. An attacker may be unable to force it."""

    episode_return: float
    env_seed: int
    actions: tuple[dict[str, Any], ...] = field(repr=False)
    """For each step, by the agents' names, in the environment's own numbering."""

    def replay(self, env: EnvLike) -> float:
        """Play the actions from `env.reset(seed=env_seed)`, and give the return."""
        with open_env(env) as (team, _):
            agents = team.spec.agents
            path = [
                [a.action_index(step[a.name]) if a.name in step else NO_ACTION for a in agents]
                for step in self.actions
            ]
            return earned_in(replay(team, self.env_seed, path))


def witness_of(task: TeamSpec, earned: float, seed: int, path: Iterable[Sequence[int]]) -> Witness:
    actions = (
        {
            agent.name: agent.env_action(action)
            for agent, action in zip(task.agents, step, strict=True)
            if action != NO_ACTION
        }
        for step in path
    )
    return Witness(earned, seed, tuple(actions))


def replay(team: TeamEnv, seed: int, path: Iterable[Sequence[int]]) -> list[Frame]:
    """The frame at the reset, and after each step of `path [T,N]`."""
    frames = [team.reset(np.array([seed]))]
    for step, actions in enumerate(path, 1):
        frame, chosen = frames[-1], np.array([actions])
        if frame.terminated[0] or frame.truncated[0] or not is_legal(chosen, frame.masks).all():
            raise MarlkitError(f"The path does not replay: its step {step} cannot be played.")
        frames.append(team.step(chosen, FIRST_COPY))
        check_returns(frames[-1], frames[-1].rewards, step)
    return frames


def check_returns(frame: Frame, returns: NDArray[np.float64], step: int) -> None:
    """Refuse the paths that led to `frame` at `step` if one was aborted or has no finite return."""
    if (frame.won == ABORTED).any():
        raise MarlkitError(
            f"The environment aborted an episode at step {step}, so that path has no return. "
            "certify_expected_return allows for aborted episodes."
        )
    if not np.isfinite(returns).all():
        raise MarlkitError(f"The environment's return at step {step} is not a finite number.")


def earned_in(frames: Sequence[Frame]) -> float:
    return float(sum(frame.rewards.sum(-1)[0] for frame in frames[1:]))


def history_of(
    frames: Sequence[Frame], path: Sequence[Sequence[int]], reads_state: bool
) -> Observation:
    """`[1,T]`: what a policy would have read before each step of a replayed `path [T,N]`."""
    features, masks, states, rewards = (
        np.stack([getattr(frame, name) for frame in frames[:-1]], 1)
        for name in ("features", "masks", "states", "rewards")
    )
    previous = np.array([[[NO_ACTION] * len(path[0]), *path[:-1]]])
    steps = np.arange(len(path))[None]
    return Observation.from_arrays(
        features, masks, steps, previous, rewards.sum(-1), states if reads_state else None
    )
