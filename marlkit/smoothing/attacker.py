"""A policy with an attacker between it and the environment."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn import functional

from marlkit.core.actions import check_scores_shape
from marlkit.core.devices import switched
from marlkit.core.errors import MarlkitError
from marlkit.core.noise import add_noise, normal_tensor
from marlkit.core.observation import Observation
from marlkit.core.policy import Memory, Policy
from marlkit.core.spec import TeamSpec
from marlkit.smoothing.settings import Radius
from marlkit.smoothing.voting import VotingPolicy, by_copy, by_episode

INSIDE = 1 - 1e-6
"""Keeps a perturbation within its radius despite rounding."""


@dataclass(frozen=True, kw_only=True)
class Threat:
    radius: Radius | None
    budget: Radius | None
    method: Literal["pgd", "random"]
    iterations: Annotated[int, Meta(ge=1, le=10_000)]
    draws: Annotated[int, Meta(ge=1, le=4096)]

    def __post_init__(self) -> None:
        if self.radius is None and self.budget is None:
            raise MarlkitError("An attack needs a radius for each step, or a total budget.")
        if self.method == "random" and self.budget is not None:
            raise MarlkitError("Random noise takes a radius, and no budget.")


class Attacked(Policy):
    """The attacker knows the network and σ, but not the victim's noise, so it draws its own.

    The memory is the squared budget that is left `[B,N]`, the memories of the attacker's draws
    `[B,N,draws,...]`, and then the victim's.
    """

    def __init__(
        self, victim: Policy, task: TeamSpec, threat: Threat, slots: list[int], seed: int
    ) -> None:
        super().__init__(task)
        self.victim, self.reads_state, self._threat = victim, victim.reads_state, threat
        self._network, self._sigma, self._draws = victim, 0.0, 1
        if isinstance(victim, VotingPolicy):
            self._network, self._sigma = victim.base, victim.bank.settings.sigma
            self._draws = threat.draws
        # cuDNN gives no gradient of a recurrent network that is not in training.
        is_recurrent = any(isinstance(each, nn.RNNBase) for each in self._network.modules())
        self._uses_cudnn = cudnn.enabled and not is_recurrent
        self._own_tensors = len(self._network.initial_memory(1, 1))
        self._rng = np.random.default_rng(seed).spawn(2)[1]
        # Under a total budget the state is one for all, so no agent's copy can be moved alone.
        state = torch.full((task.size, task.state_size * self.reads_state), threat.budget is None)
        self._reach = torch.cat([torch.from_numpy(task.is_real_feature), state], -1)
        self._reach[[slot for slot in range(task.size) if slot not in slots]] = False
        self._reach = self._reach.to(self.input_device)

    @property
    def input_device(self) -> torch.device:
        return self._network.input_device

    def initial_memory(self, episodes: int, agents: int) -> Memory:
        return self.start(range(episodes), agents)

    def start(self, episodes: range, agents: int) -> Memory:
        budget = np.inf if self._threat.budget is None else self._threat.budget
        left = torch.full((len(episodes), agents), budget**2, dtype=torch.float64)
        left = left.to(self.input_device)
        draws = self._network.first_memory(self._draws * len(episodes), agents)
        own = (by_episode(tensor, len(episodes)) for tensor in draws)
        return left, *own, *self.victim.start(episodes, agents)

    def forward(self, observation: Observation, memory: Memory) -> tuple[Tensor, Memory]:
        left, rows = memory[0], len(memory[0])
        own = tuple(map(by_copy, memory[1 : 1 + self._own_tensors]))
        radius = np.inf if self._threat.radius is None else self._threat.radius
        limit = left.sqrt().clamp(max=radius)[:, None, :, None] * INSIDE
        reach = self._reach & observation.present[..., None]
        if self._threat.method == "random":
            noise = normal_tensor(reach.shape, self._rng, reach.device)
            change = _unit(noise * reach) * limit
        else:
            noisy = add_noise(observation, self.spec, self._sigma, self._rng, self._draws)
            change = self._descend(noisy, own, reach, limit)
            change = change if self._threat.budget is None else _affordable(change, left)
            if own:
                _, own = self._network(_moved(noisy, change), own)
        moved = _moved(observation, change).to(self.victim.input_device)
        scores, theirs = self.victim(moved, memory[1 + self._own_tensors :])
        left = (left - change.square().sum((1, 2, 3))[:, None]).clamp(min=0)
        return scores, (left, *(by_episode(tensor, rows) for tensor in own), *theirs)

    def _descend(self, noisy: Observation, memory: Memory, reach: Tensor, limit: Tensor) -> Tensor:
        """Projected gradient descent on the share of the draws that keep the agent's action.

        It gives the best change `[B,1,N,F]` that it met. Under a budget, that is the first one
        that turns most draws, or none.
        """
        thrifty, mask = self._threat.budget is not None, noisy.mask.unflatten(0, (self._draws, -1))
        change = torch.zeros_like(reach, dtype=torch.float64)
        best, best_gain = change, noisy.features.new_full(reach.shape[:-1], -torch.inf)
        kept = scale = None
        for _ in range(self._threat.iterations + 1):
            with torch.enable_grad(), switched(cudnn, "enabled", self._uses_cudnn):
                variable = change.clone().requires_grad_()
                scores = self._network(_moved(noisy, variable), memory)[0]
                check_scores_shape(scores.shape, noisy.mask.shape)
                if not scores.requires_grad:
                    raise MarlkitError(
                        "This policy's scores have no gradient. Use method='random'."
                    )
                scores = scores.unflatten(0, (self._draws, -1)).masked_fill(~mask, -torch.inf)
                if kept is None:
                    kept = functional.one_hot(scores.argmax(-1).mode(0).values, mask.shape[-1]) > 0
                leads = _leads(scores, kept)
                if scale is None:
                    # Scores come in any units. This one keeps the sigmoid below from saturating.
                    spread, mean = torch.std_mean(leads.detach(), 0, correction=0)
                    scale = (spread / 2 + mean.abs() / 10).clamp(min=1e-30)
                gain = functional.logsigmoid(-leads / scale).logsumexp(0)
                (gradient,) = torch.autograd.grad(gain.sum(), variable, materialize_grads=True)
            if thrifty:
                gain = torch.where((leads < 0).float().mean(0) > 0.5, 0, -torch.inf)
            better = gain > best_gain
            best, best_gain = (
                torch.where(better[..., None], change, best),
                gain.where(better, best_gain),
            )
            stride = limit * (1.25 if thrifty else 2.5) / self._threat.iterations
            change = change + stride * _unit(gradient.nan_to_num() * reach)
            change = _unit(change) * change.norm(dim=-1, keepdim=True).minimum(limit)
        return best


def _leads(scores: Tensor, kept: Tensor) -> Tensor:
    """How far the `kept` action's score is above the best other; 0 where there is no other."""
    own, other = (scores.masked_fill(out, -torch.inf).amax(-1) for out in (~kept, kept))
    return (own - other).nan_to_num(0, 0, 0)


def _unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.double(), dim=-1, eps=1e-300)


def _moved(observation: Observation, change: Tensor) -> Observation:
    """`change [B,1,N,F]` added to the features and state of each copy of B rows."""

    def add(field: Tensor, part: Tensor) -> Tensor:
        return (torch.unflatten(field, 0, (-1, len(change))) + part.float()).flatten(0, 1)

    features, state = change.tensor_split([observation.features.shape[-1]], -1)
    return replace(
        observation,
        features=add(observation.features, features),
        state=None if observation.state is None else add(observation.state, state),
    )


def _affordable(change: Tensor, left: Tensor) -> Tensor:
    """The cheapest agents' changes, as far as the squared budget `left [B,N]` goes."""
    costs, order = change.square().sum(-1)[:, 0].sort(-1)
    paid = torch.zeros_like(left, dtype=torch.bool).scatter(1, order, costs.cumsum(-1) <= left)
    return change * paid[:, None, :, None]
