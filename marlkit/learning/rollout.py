"""The rollout loop, which training, evaluation, recording and certification share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from loky import cpu_count
from numpy.typing import NDArray

from marlkit.core.actions import Actions, Masks, Scores
from marlkit.core.env import NO_ACTION, UNDECIDED, Frame, TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation
from marlkit.core.policy import Policy, acting, memory_bytes
from marlkit.envs.copies import DEFAULT_STEP_LIMIT

MEMORY_BYTES = 256 << 20
"""Fewer episodes run side by side where the policy's memory of them would pass this."""

Choose = Callable[[Scores, Masks], Actions]
Watch = Callable[[NDArray[np.int64], Actions | None, Frame], None]
"""Is shown the running copies, their actions (None at the reset), and the frame that followed."""


@dataclass(frozen=True)
class Outcomes:
    """One entry an episode."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    won: NDArray[np.int8]
    truncated: NDArray[np.bool_]


def unwatched(copies: NDArray[np.int64], actions: Actions | None, frame: Frame) -> None:
    """The default `Watch`."""


def waves(env: TeamEnv, policy: Policy, episodes: int) -> Iterator[range]:
    """The numbers of the episodes, in groups that can run side by side."""
    each = memory_bytes(policy.start(range(1), env.spec.size))
    size = max(1, min(env.max_copies, MEMORY_BYTES // max(each, 1)))
    return (range(first, min(first + size, episodes)) for first in range(0, episodes, size))


@contextmanager
def _leaving_cores(count: int) -> Iterator[None]:
    """Between two operations torch's idle threads spin, on the cores that workers need."""
    threads = torch.get_num_threads()
    fewer = max(1, min(threads, cpu_count() - count)) if count else threads
    with ExitStack() as stack:
        if fewer < threads:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(fewer)
        yield


def rollout(
    env: TeamEnv,
    policy: Policy,
    seeds: NDArray[np.int64],
    wave: range,
    choose: Choose,
    watch: Watch = unwatched,
) -> Outcomes:
    """Play the episodes of one wave to their ends. Episode i starts from `seeds[i]`."""
    count = len(wave)
    outcomes = Outcomes(
        np.zeros(count),
        np.zeros(count, np.int64),
        np.full(count, UNDECIDED, np.int8),
        np.zeros(count, np.bool_),
    )
    copies = np.arange(count)
    actions = np.full((count, env.spec.size), NO_ACTION)
    frame = env.reset(seeds[wave.start : wave.stop])
    watch(copies, None, frame)
    step, rewards, longest = 0, np.zeros(count), max(env.spec.horizon or 0, DEFAULT_STEP_LIMIT)
    with acting(policy), _leaving_cores(env.processes):
        memory, device = policy.start(wave, env.spec.size), policy.input_device
        while len(copies):
            observation = Observation.from_arrays(
                frame.features[:, None],
                frame.masks[:, None],
                np.full((len(copies), 1), step),
                actions[:, None],
                rewards[:, None],
                frame.states[:, None] if policy.reads_state else None,
            )
            scores, memory = policy(observation.to(device), memory)
            actions = choose(scores.numpy(force=True)[:, 0], frame.masks)
            frame = env.step(actions, copies)
            watch(copies, actions, frame)
            step, rewards = step + 1, frame.rewards.sum(-1)
            outcomes.returns[copies] += rewards
            over = frame.terminated | frame.truncated
            if step > longest and not over.all():
                raise MarlkitError(
                    f"An episode has passed {longest:,} steps. A TeamEnv must truncate its own "
                    "episodes, and declare any longer time limit as its spec's horizon."
                )
            if over.any():
                outcomes.lengths[copies[over]] = step
                outcomes.won[copies[over]] = frame.won[over]
                outcomes.truncated[copies[over]] = ~frame.terminated[over]
                rows = np.flatnonzero(~over)
                copies, actions, rewards = copies[rows], actions[rows], rewards[rows]
                frame = frame.select(rows)
                memory = tuple(tensor[torch.from_numpy(rows)] for tensor in memory)
    return outcomes
