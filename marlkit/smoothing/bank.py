"""A bank of noisy copies of a policy, counted in chunks."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.core.actions import check_scores_shape, count_greedy_actions, read_totals
from marlkit.core.errors import MarlkitError
from marlkit.core.noise import add_noise, compute_grid_spacing
from marlkit.core.observation import Observation, repeat_rows
from marlkit.core.policy import Memory, Policy, memory_bytes
from marlkit.core.spec import TeamSpec
from marlkit.smoothing.settings import Smoothing

Counts = NDArray[np.int64]
Memories = tuple[Memory, ...]
"""One for each chunk."""

CHUNK_BYTES = 32 << 20
"""What one chunk's inputs, memory and layers should take, so as to stay in the cache."""
GPU_CHUNK_BYTES = 512 << 20
LAYER_BYTES = 1024
"""A guess at what a network's layers hold for one agent at one step."""
MAX_VOTER_BYTES = 1 << 30
FIRST_CHUNK = 64
"""Where sampling may stop early, the chunks double from this size."""


class Stream(IntEnum):
    """The independent uses of noise."""

    VOTES = 0
    SAMPLES = 1


class Bank:
    """Each of `size` samples has its own noise, and its own memory unless the scope is "step".

    It takes B rows at once. Those of the votes are separate episodes, with noise of their own.
    Those of the samples share theirs, which a union bound over the rows allows.

    Observations come on the CPU. Noise, memories, scores and counts are on the policy's device.
    """

    def __init__(
        self,
        policy: Policy,
        task: TeamSpec,
        settings: Smoothing,
        stream: Stream,
        *,
        stops_early: bool = False,
    ) -> None:
        self.policy, self.task, self.settings, self._stream = policy, task, settings, stream
        self.size = settings.votes if stream == Stream.VOTES else settings.samples
        self._shares_memory = settings.scope == "step"
        each_memory = memory_bytes(policy.initial_memory(1, task.size))
        inputs = task.features + policy.reads_state * task.state_size
        each_step = task.size * (8 * inputs + LAYER_BYTES)
        self.device = policy.input_device
        chunk_bytes = CHUNK_BYTES if self.device.type == "cpu" else GPU_CHUNK_BYTES
        self.capacity = max(1, chunk_bytes // (each_memory + each_step))
        """How many noisy rows go through the policy at once."""
        self.chunks = _chunks(self.size, FIRST_CHUNK if stops_early else self.size, self.capacity)
        self.memory_bytes = each_memory * (len(self.chunks) if self._shares_memory else self.size)
        # A large memory costs more to copy than a step does, so it takes many steps at once.
        self.steps_at_once = 1 if self._shares_memory else max(1, each_memory // each_step)
        if stream == Stream.VOTES and self.memory_bytes > MAX_VOTER_BYTES:
            raise MarlkitError(
                f"The memories of {self.size:,} votes need {self.memory_bytes / 2**30:.1f} GiB, "
                f"and the limit is {MAX_VOTER_BYTES >> 30} GiB. Use fewer votes."
            )

    def initial_memory(self, chunk: range, rows: int = 1) -> Memory:
        copies = 1 if self._shares_memory else len(chunk)
        return self.policy.first_memory(copies * rows, self.task.size)

    def groups(self, rows: int, chunk: range) -> list[slice]:
        """`rows` rows, in groups that `chunk` should take at once."""
        size = max(1, self.capacity // len(chunk))
        return [slice(first, first + size) for first in range(0, rows, size)]

    def count(
        self,
        observation: Observation,
        memories: Memories | None,
        episode: int = 0,
        *,
        keep_memories: bool = True,
        report: Callable[[float], None] = lambda done: None,
    ) -> tuple[Counts, Memories]:
        """How many samples choose each action `[B,T,N,A]` in `observation [B,T]`.

        From `memories=None` and without `keep_memories`, only one chunk's memory exists at a time.
        """
        total, kept = None, []
        for index, chunk in enumerate(self.chunks):
            memory = None if memories is None else memories[index]
            counts, memory = self.count_chunk(observation, chunk, memory, episode)
            total = counts if total is None else total.add_(counts)
            if keep_memories:
                kept.append(memory)
            report(chunk.stop / self.size)
        assert total is not None
        return read_totals(total).astype(np.int64), tuple(kept)

    def count_chunk(
        self, observation: Observation, chunk: range, memory: Memory | None, episode: int = 0
    ) -> tuple[Tensor, Memory]:
        if memory is None:
            memory = self.initial_memory(chunk, len(observation.step))
        counts = []
        for piece in observation.pieces(self.steps_at_once):
            scores, memory = self.score(piece, chunk, memory, episode)
            counts.append(count_greedy_actions(scores, piece.mask.to(self.device)))
        return torch.cat(counts, 1), memory

    def score(
        self, piece: Observation, chunk: range, memory: Memory, episode: int = 0
    ) -> tuple[Tensor, Memory]:
        """The scores `[samples,B,T,N,A]` that one chunk gives, and its memory afterwards."""
        # Noise depends on the step, and not on how steps are grouped, so a replay repeats it.
        noisy = Observation.join_steps([self._noisy(x, chunk, episode) for x in piece.pieces(1)])
        if self._shares_memory and memory:
            scores, _ = self.policy(noisy, tuple(repeat_rows(each, len(chunk)) for each in memory))
            _, memory = self.policy(piece.to(self.device), memory)
        else:
            scores, memory = self.policy(noisy, memory)
        check_scores_shape(scores.shape, noisy.mask.shape)
        return scores.reshape(len(chunk), *piece.mask.shape), memory

    def _noisy(self, clean: Observation, chunk: range, episode: int) -> Observation:
        key = (int(self._stream), episode, int(clean.step[0, 0]), chunk.start)
        # A seed of None draws fresh entropy from the system.
        rng = np.random.default_rng(np.random.SeedSequence(self.settings.seed, spawn_key=key))
        is_vote = self._stream == Stream.VOTES
        return add_noise(
            clean.to(self.device),
            self.task,
            self.settings.sigma,
            rng,
            len(chunk),
            same_in_rows=not is_vote,
            # So that a bound on the expected return counts a perturbed state once.
            same_on_state=is_vote,
            grid_spacing=compute_grid_spacing(self.settings.sigma),
        )


def _chunks(samples: int, first: int, largest: int) -> list[range]:
    chunks, start = [], 0
    while start < samples:
        chunks.append(range(start, min(start + min(max(start, first), largest), samples)))
        start = chunks[-1].stop
    return chunks
