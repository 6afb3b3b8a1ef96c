"""Random episodes, kept as a few numbers a step so that large observations do not pile up."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from marlkit.core.actions import greedy_actions
from marlkit.core.env import Frame, TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation
from marlkit.core.policy import Memory, Policy
from marlkit.core.spec import TeamSpec


class IndifferentPolicy(Policy):
    """Gives every action the same value, in any task. With `epsilon=1`, it plays at random."""

    def __init__(self) -> None:
        super().__init__(TeamSpec((), 0))

    def fitted_to(self, task: TeamSpec) -> Policy:
        return self

    def forward(self, observation: Observation, memory: Memory) -> tuple[torch.Tensor, Memory]:
        return torch.zeros(observation.mask.shape), memory


@dataclass(frozen=True)
class Glimpse:
    """One copy's frame."""

    digests: dict[str, int]
    """A checksum of each field."""
    choices: NDArray[np.int64]
    """[N], how many actions are legal."""
    lowest: float
    highest: float
    """Of the features."""
    reward: float
    state_is_joined: bool
    terminated: bool
    truncated: bool

    @classmethod
    def of(cls, frame: Frame, row: int) -> "Glimpse":
        features = frame.features[row]
        return cls(
            digests={name: zlib.crc32(array[row].tobytes()) for name, array in vars(frame).items()},
            choices=frame.masks[row].sum(-1),
            lowest=float(features.min()) if features.size else 0.0,
            highest=float(features.max()) if features.size else 0.0,
            reward=float(frame.rewards[row].sum()),
            state_is_joined=np.array_equal(frame.states[row], features.ravel()),
            terminated=bool(frame.terminated[row]),
            truncated=bool(frame.truncated[row]),
        )


@dataclass
class Play:
    episodes: list[list[Glimpse]] = field(default_factory=list)
    """Each starts with its reset."""
    seconds: float = 0.0
    """Spent inside the environment's steps."""

    @property
    def steps(self) -> int:
        return sum(len(episode) - 1 for episode in self.episodes)

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds


def play_at_random(team: TeamEnv, seeds: Sequence[int], max_steps: int) -> Play:
    """An episode from each seed, which alone decides its actions too."""
    play = Play()
    for first in range(0, len(seeds), team.max_copies):
        _play_wave(team, seeds[first : first + team.max_copies], max_steps, play)
    return play


def _play_wave(team: TeamEnv, seeds: Sequence[int], max_steps: int, play: Play) -> None:
    # Not the stream of the seed itself, which the environment may draw from.
    rngs = [np.random.default_rng(seed).spawn(1)[0] for seed in seeds]
    episodes: list[list[Glimpse]] = [[] for _ in seeds]
    play.episodes += episodes
    copies, frame = np.arange(len(seeds)), team.reset(np.array(seeds, np.int64))
    for step in range(max_steps + 1):
        _check_frame(team.spec, frame, len(copies), step)
        for row, copy in enumerate(copies):
            episodes[copy].append(Glimpse.of(frame, row))
        # As in a rollout, a reset ends nothing.
        running = ~(frame.terminated | frame.truncated) | (step == 0)
        copies, masks = copies[running], frame.masks[running]
        if step == max_steps or not len(copies):
            return
        actions = greedy_actions(np.stack([rngs[c].random(masks.shape[1:]) for c in copies]), masks)
        before, start = frame, time.perf_counter()
        frame = team.step(actions, copies)
        play.seconds += time.perf_counter() - start
        for name, array in vars(before).items():
            if np.shares_memory(array, getattr(frame, name)):
                raise MarlkitError(
                    f"Step {step + 1} reuses the array of `{name}`, which belongs to the caller."
                )


def _check_frame(spec: TeamSpec, frame: Frame, copies: int, step: int) -> None:
    """Nothing else checks the frames of a TeamEnv, since that would cost more than a fast step."""
    for name, blank in vars(Frame.blank(spec, copies)).items():
        array = getattr(frame, name)
        if (array.dtype, array.shape) != (blank.dtype, blank.shape):
            raise MarlkitError(
                f"`{name}` at step {step} is {array.dtype} {array.shape}, and should be "
                f"{blank.dtype} {blank.shape}."
            )
        if not np.isfinite(array).all():
            raise MarlkitError(f"`{name}` at step {step} holds NaN or infinity.")
    for slot, agent in enumerate(spec.agents):
        if frame.masks[:, slot, agent.actions :].any():
            raise MarlkitError(
                f"The mask of agent {agent.name!r} at step {step} allows more than its "
                f"{agent.actions} actions."
            )
