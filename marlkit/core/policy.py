"""The policy: a pure function from observations and memory to action scores and memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from marlkit.core.actions import greedy_actions
from marlkit.core.batch import Batch
from marlkit.core.blocks import Blocks, columns_in, width_of
from marlkit.core.devices import device_of, full_precision
from marlkit.core.dicts import ActMemory, ByAgent, Reward, inner_memory, read_step, write_step
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation
from marlkit.core.policy_file import Origin, save_policy
from marlkit.core.spec import TeamSpec

Memory = tuple[Tensor, ...]
"""Tensors with leading axes [B,N]; none for a feed-forward policy."""


@dataclass(frozen=True, kw_only=True)
class PolicyConfig:
    """The options that shape a policy. Its file stores them, and fine-tuning keeps them."""


class Policy(nn.Module):
    """Subclasses write `forward`, and `initial_memory` if they remember anything."""

    Config: ClassVar[type[PolicyConfig]] = PolicyConfig
    stochastic: bool = False
    """Whether the scores are logits to sample from, and not values."""
    reads_state: bool = False
    aligns: ClassVar[bool] = False
    """Whether it passes features through `aligned_features`. If not, its `spec` has no blocks."""
    reads_reward: bool = False
    """Whether `act` insists on the previous step's reward."""

    def __init__(self, spec: TeamSpec, config: PolicyConfig | None = None) -> None:
        super().__init__()
        self.spec = spec
        """The sizes that it has room for."""
        self.task = spec
        """The agents and spaces that it is given. `fitted_to` gives a policy for another task."""
        self.reward_scales: dict[str, float] = {}
        """What each task's rewards were multiplied by, to bring them to one range."""
        self.config = config or self.Config()
        self.origin: Origin | None = None
        self.file: Path | None = None
        """Where it was loaded from, or saved by its run."""
        self.report: Any = None
        """What `harden` measured, or `pretrain` on held-out episodes. It is not saved."""

    def forward(self, observation: Observation, memory: Memory) -> tuple[Tensor, Memory]:
        """Scores `[B,T,N,A]`, and the memory after the T steps. It must change neither argument."""
        raise NotImplementedError

    if TYPE_CHECKING:
        __call__ = forward

    def initial_memory(self, episodes: int, agents: int) -> Memory:
        return ()

    @property
    def window(self) -> int | None:
        """How many of the latest observations can affect the scores; None for all of them."""
        return None if self.initial_memory(1, 1) else 1

    @property
    def replay_steps(self) -> int | None:
        """How many of the latest steps give the same scores from a new memory; None for all."""
        return None

    @property
    def input_device(self) -> torch.device:
        """Where `forward` wants its observations: with the weights."""
        return device_of(self)

    @property
    def reactive(self) -> bool:
        """Whether an agent's scores depend on its own features, mask and previous action alone.

        A tree search then samples each such input once, however many nodes show it.
        """
        return False

    def observe(self, batch: Batch) -> None:
        """Update any running statistics from new training data."""

    def in_hindsight(self, batch: Batch) -> Batch:
        """Recorded episodes, as the policy should see them if it is to learn from them."""
        return batch

    def leave_room(self, tasks: Sequence[TeamSpec]) -> None:
        """It is new, and will learn `tasks`. Inputs that they lack should have no effect later."""

    def start(self, episodes: range, agents: int) -> Memory:
        """The memory that the episodes with these numbers begin with, in a rollout."""
        return self.first_memory(len(episodes), agents)

    def first_memory(self, episodes: int, agents: int) -> Memory:
        """`initial_memory`, on this policy's device."""
        return tuple(each.to(self.input_device) for each in self.initial_memory(episodes, agents))

    def scores(self, observation: Observation) -> Tensor:
        """Scores `[B,T,N,A]` for episodes from their start. An absent agent's may be anything."""
        episodes, _, agents = observation.present.shape
        return self(observation, self.first_memory(episodes, agents))[0]

    def fitted_to(self, task: TeamSpec) -> "Policy":
        """The policy that plays `task`, provided that there is room. It shares these weights."""
        if not isinstance(task, TeamSpec):
            raise MarlkitError("A task is a dataset's `spec`. See also load_policy(path, env=...).")
        self.check_room_for(task, with_state=self.reads_state)
        if task == self.task:
            return self
        fitted = _with_own_policies(self)
        fitted.switch_to(task)
        return fitted

    def check_room_for(self, task: TeamSpec, *, with_state: bool) -> None:
        self.spec.check_room_for(task, with_state=with_state)

    def misreads(self, task: TeamSpec) -> bool:
        """Whether `act` would accept the features of `task`, and put them in the wrong columns."""
        if not (self.spec.blocks or self.spec.state_blocks) or task.features != self.task.features:
            return False
        fitted, features = self.fitted_to(task), torch.arange(1, task.features + 1)
        if not fitted.aligned_features(features).equal(self.aligned_features(features)):
            return True
        if not self.reads_state or task.state_size != self.task.state_size:
            return False
        states = torch.arange(1, task.state_size + 1)
        return not fitted.aligned_states(states).equal(self.aligned_states(states))

    def switch_to(self, task: TeamSpec) -> None:
        """Make `task` that of this policy, and of those inside it."""
        switch_policies(self, task)

    def aligned_features(self, features: Tensor) -> Tensor:
        """The task's `[...,O]` in the columns of `spec`'s blocks. Without blocks, as they are."""
        return _aligned(features, self.spec.blocks, self.task.blocks)

    def aligned_states(self, states: Tensor) -> Tensor:
        return _aligned(states, self.spec.state_blocks, self.task.state_blocks)

    def used_columns(self, tasks: Sequence[TeamSpec]) -> tuple[Tensor, Tensor]:
        """Which of `spec`'s features `[O]` and of its state `[S]` any of `tasks` fills."""
        spec = self.spec
        features, states = torch.zeros(spec.features), torch.zeros(spec.state_size)
        for task in tasks:
            seen = _aligned(torch.ones(task.features), spec.blocks, task.blocks)
            features[: len(seen)] += seen
            seen = _aligned(torch.ones(task.state_size), spec.state_blocks, task.state_blocks)
            states[: len(seen)] += seen
        return features > 0, states > 0

    def act(
        self,
        observations: ByAgent,
        memory: ActMemory[Memory] | None = None,
        infos: ByAgent | None = None,
        state: Any = None,
        reward: Reward = None,
    ) -> tuple[dict[Any, Any], ActMemory[Memory]]:
        """Choose greedily from PettingZoo's dicts. `memory=None` starts an episode."""
        task = self.task
        inner = self.first_memory(1, task.size) if memory is None else inner_memory(memory, tuple)
        observation = self.read_step(observations, memory, infos, state, reward)
        with acting(self):
            scores, inner = self(observation.to(self.input_device), inner)
        actions = greedy_actions(scores.numpy(force=True), observation.mask.numpy())
        return write_step(task, observations, memory, actions[0, 0], inner)

    def read_step(
        self,
        observations: ByAgent,
        memory: ActMemory[Any] | None,
        infos: ByAgent | None,
        state: Any,
        reward: Reward,
    ) -> Observation:
        """The arguments of `act`, as an observation with B = T = 1."""
        if self.reads_reward and memory is not None and reward is None:
            raise MarlkitError("This policy reads the rewards: pass the last step's as reward=.")
        if self.reads_reward and not isinstance(reward, Mapping | Real | None):
            raise MarlkitError("`reward` is PettingZoo's dict of rewards, or the team's number.")
        return read_step(
            self.task, observations, memory, infos, state, reward, reads_state=self.reads_state
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file, atomically. It replaces any file at `path`."""
        if self.origin is None:
            raise MarlkitError(
                "Only a policy from train, pretrain, finetune or harden can be saved."
            )
        save_policy(self, path, self.origin.algorithm_name, self.origin.env)


def switch_policies(module: nn.Module, task: TeamSpec) -> None:
    for each in module.modules():
        if isinstance(each, Policy):
            each.task = task


def _with_own_policies[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """A copy that shares all but the policies in it."""
    if not any(isinstance(each, Policy) for each in module.modules()):
        return module
    own = copy(module)
    own._modules = {
        name: None if child is None else _with_own_policies(child)
        for name, child in module._modules.items()
    }
    return own


def _aligned(values: Tensor, room: Blocks, blocks: Blocks) -> Tensor:
    if not room or not blocks or room == blocks:
        return values
    aligned = values.new_zeros(*values.shape[:-1], width_of(room))
    return aligned.index_copy_(
        -1, torch.tensor(columns_in(room, blocks), device=values.device), values
    )


@contextmanager
def acting(module: nn.Module) -> Iterator[None]:
    """Switch off dropout and gradients, and put each submodule's mode back afterwards."""
    training = [submodule for submodule in module.modules() if submodule.training]
    if training:
        module.eval()
    try:
        with torch.no_grad(), full_precision(module):
            yield
    finally:
        for submodule in training:
            submodule.training = True


def memory_bytes(memory: Memory) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in memory)
