"""The deployed vote, as a policy that the rollout loop can play."""

from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.core.devices import CPU
from marlkit.core.observation import Observation
from marlkit.core.policy import Memory, Policy
from marlkit.smoothing.bank import Bank


class VotingPolicy(Policy):
    """Scores are counts of votes.

    The memory is the episode's number `[B,N]`, which keys seeded noise, and then the memories
    `[B,N,voters,...]` of each of the bank's chunks in turn.
    """

    def __init__(self, bank: Bank) -> None:
        super().__init__(bank.task)
        self.bank, self.base, self.reads_state = bank, bank.policy, bank.policy.reads_state
        self._tensors_in_chunk = len(bank.policy.initial_memory(1, 1))

    @property
    def input_device(self) -> torch.device:
        return CPU

    def initial_memory(self, episodes: int, agents: int) -> Memory:
        return self.start(range(episodes), agents)

    def start(self, episodes: range, agents: int) -> Memory:
        numbers = torch.tensor(episodes)[:, None].expand(-1, agents)
        memories = chain(*map(self.bank.initial_memory, self.bank.chunks))
        voters = [by_episode(tensor, 1) for tensor in memories]
        return numbers, *(tensor.expand(len(episodes), *tensor.shape[1:]) for tensor in voters)

    def forward(self, observation: Observation, memory: Memory) -> tuple[Tensor, Memory]:
        numbers, *voters = memory
        counts, after = [], []
        for rows in self._groups(numbers.numpy()[:, 0]):
            tensors = iter(by_copy(tensor[rows]) for tensor in voters)
            chunks = tuple(zip(*[tensors] * self._tensors_in_chunk, strict=True)) or None
            first = int(numbers[rows.start, 0])
            counted, chunks = self.bank.count(observation.rows(rows), chunks, first)
            counts.append(counted)
            after.append([by_episode(tensor, len(counted)) for tensor in chain(*chunks)])
        voters = [torch.cat(parts) for parts in zip(*after, strict=True)]
        return torch.from_numpy(np.concatenate(counts, dtype=np.float32)), (numbers, *voters)

    def _groups(self, numbers: NDArray[np.int64]) -> list[slice]:
        """Episode 0 goes alone, so that its seeded noise is that of `act` and `certify`."""
        alone = int(numbers[0] == 0)
        others = self.bank.groups(len(numbers) - alone, self.bank.chunks[0])
        return [slice(0, 1)] * alone + [slice(s.start + alone, s.stop + alone) for s in others]


def by_episode(memory: Tensor, episodes: int) -> Tensor:
    """From noisy copies' memories `[copies·B,N,...]` to `[B,N,copies,...]`, as a rollout needs."""
    return torch.unflatten(memory, 0, (-1, episodes)).movedim(0, 2)


def by_copy(memory: Tensor) -> Tensor:
    return memory.movedim(2, 0).flatten(0, 1)
