"""How much each agent's choice matters to the team: COMA's advantage (Foerster et al., 2018)."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.core.actions import Actions
from marlkit.core.env import FIRST_COPY, SnapshotError, TeamEnv
from marlkit.core.episodes import Episode
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation
from marlkit.core.policy import Policy
from marlkit.envs.snapshots import verify_snapshots
from marlkit.nets.critic import Critic
from marlkit.smoothing.bank import Counts
from marlkit.smoothing.bounds import Floats
from marlkit.smoothing.stopping import Rows

Value = Callable[[Rows, Actions], Floats]
"""The team's value `[R]` of joint actions `[R,N]`, each at one of the steps `[R]`."""

MAX_AGENTS = 64
"""Each agent's importance takes joint values of the whole team, which is quadratic work."""
CRITIC_STEPS = 16
"""How many states a critic is shown, up to the one that it values."""


@runtime_checkable
class JointlyValued(Protocol):
    value_reads_state: bool

    def joint_value(self, scores: Tensor, actions: Tensor, states: Tensor) -> Tensor: ...


def importance(value: Value | None, actions: Actions, votes: Counts) -> Floats:
    """`[T,N]`: the value of `actions [T,N]`, less its mean as one agent follows `votes [T,N,A]`.

    It is clipped at 0. Without a value, or with over `MAX_AGENTS` agents, it is 1 for all.
    """
    if value is None or actions.shape[1] > MAX_AGENTS:
        return np.ones(actions.shape)
    steps, agents, others = np.nonzero(votes * (actions[..., None] != np.arange(votes.shape[-1])))
    losses = np.zeros(votes.shape)
    if len(steps):
        changed = actions[steps]
        changed[np.arange(len(steps)), agents] = others
        both = value(np.tile(steps, 2), np.vstack([actions[steps], changed]))
        losses[steps, agents, others] = both[: len(steps)] - both[len(steps) :]
    advantages = (losses * votes).sum(-1) / np.maximum(votes.sum(-1), 1)
    return np.asarray(np.nan_to_num(advantages, posinf=0).clip(min=0))


def own_value(policy: Policy, history: Observation, states: NDArray[Any] | None) -> Value | None:
    """The policy's joint value in the last T steps of `history`, whose states are `[T,S]`."""
    if not isinstance(policy, JointlyValued) or (states is None and policy.value_reads_state):
        return None
    given, device = np.zeros((1, 0), np.float32) if states is None else states, policy.input_device

    def value(steps: Rows, actions: Actions) -> Floats:
        scores = policy.scores(history.to(device))[:, -len(given) :][:, torch.from_numpy(steps)]
        joint, seen = (torch.from_numpy(each)[None].to(device) for each in (actions, given[steps]))
        return policy.joint_value(scores, joint, seen)[0].double().numpy(force=True)

    return value


def look_ahead(
    policy: Policy, team: TeamEnv, snapshots: NDArray[Any], states: NDArray[np.float32]
) -> Value:
    """The next reward from `snapshots [T]`, and what follows it if the policy has a critic.

    `states [T,S]` are those of the snapshots.
    """
    critic = getattr(policy, "critic", None)

    def value(steps: Rows, actions: Actions) -> Floats:
        values = []
        for first in range(0, len(steps), team.max_copies):
            some = slice(first, first + team.max_copies)
            team.restore(snapshots[steps[some]])
            frame = team.step(actions[some], np.arange(len(steps[some])))
            values.append(frame.rewards.sum(-1))
            if isinstance(critic, Critic) and _reads_states(policy, team):
                recent = np.maximum(steps[some, None] + np.arange(2 - CRITIC_STEPS, 1), 0)
                seen = torch.from_numpy(np.hstack([states[recent], frame.states[:, None]]))
                seen = seen.to(policy.input_device)
                clock = seen.new_zeros(seen.shape[:2], dtype=torch.int64)
                later = critic(policy.aligned_states(seen), clock)[:, -1]
                values[-1] += later.numpy(force=True) * ~frame.terminated
        return np.concatenate(values)

    return value


def _reads_states(policy: Policy, team: TeamEnv) -> bool:
    """An actor may fit a task whose state is too large for its critic."""
    try:
        policy.check_room_for(team.spec, with_state=True)
    except MarlkitError:
        return False
    return True


def episode_importance(
    policy: Policy, team: TeamEnv, seed: int, episode: Episode, history: Observation, votes: Counts
) -> Floats:
    """By the best value at hand, in an episode that `team` played from `seed`."""
    states = episode.states[:-1]

    def through_snapshots(steps: Rows, actions: Actions) -> Floats:
        verify_snapshots(team, seed, len(episode.actions))
        team.reset(np.array([seed]))
        snapshots = []
        for played in episode.actions:
            snapshots.append(team.snapshot(FIRST_COPY))
            team.step(played[None], FIRST_COPY)
        return look_ahead(policy, team, np.concatenate(snapshots), states)(steps, actions)

    value = own_value(policy, history, states) or through_snapshots
    try:
        return importance(value, episode.actions, votes)
    except SnapshotError:
        return importance(None, episode.actions, votes)
