"""A user's own torch module or function as a policy."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from marlkit.core.devices import Device, find_device, placed
from marlkit.core.dicts import ByAgent, check_by_agent
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation, without_repeats
from marlkit.core.policy import Memory, Policy, acting
from marlkit.core.spaces import find_mask, without_mask
from marlkit.core.spec import AgentSpec, Part, TeamSpec
from marlkit.nets.scaling import pad_to

Scorer = Callable[[Tensor], Any]
"""From observations `[...,features]` to action scores `[...,actions]`."""


@runtime_checkable
class Fitting(Protocol):
    def fitted_to(self, task: TeamSpec) -> Policy: ...


PolicyLike = Fitting | Scorer


def check_policy_like(policy: object) -> None:
    if not (isinstance(policy, Fitting) or callable(policy)):
        raise MarlkitError(
            "A policy is a marlkit policy, a torch module or a function; this is a "
            f"{type(policy).__name__}. marlkit.load_policy(path) reads a saved one."
        )


class Placed(nn.Module):
    """A function, and a buffer that says on which device it wants its input."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        self.register_buffer("place", torch.empty(0))

    def forward(self, features: Tensor) -> Any:
        return self.scorer(features)


def place_policy(policy: Policy | Scorer, device: Device | None) -> Policy | Scorer:
    """`policy` itself, or else a copy of it on `device`."""
    if device is None:
        return policy
    if isinstance(policy, nn.Module) and (isinstance(policy, Policy) or policy.state_dict()):
        return placed(policy, device)
    return Placed(policy).to(find_device(device))


def fit_policy(policy: PolicyLike, task: TeamSpec) -> Policy:
    check_policy_like(policy)
    return policy.fitted_to(task) if isinstance(policy, Fitting) else PlainPolicy(policy, task)


class PlainPolicy(Policy):
    """Calls the scorer once for each agent, so it never sees a teammate's row or any padding."""

    def __init__(self, scorer: Scorer, spec: TeamSpec) -> None:
        super().__init__(spec)
        self.scorer = scorer

    @property
    def reactive(self) -> bool:
        return True

    def forward(self, observation: Observation, memory: Memory) -> tuple[Tensor, Memory]:
        seen = without_repeats(observation.present).flatten(0, 1).any(0)
        # On a GPU, skipping the absent would take a copy to the host.
        present = seen.tolist() if seen.is_cpu else [True] * len(seen)
        rows, scores = observation.features.flatten(0, 1), []
        for slot, agent in enumerate(self.spec.agents):
            if present[slot]:
                given = self.score(rows[:, slot, : agent.features], agent.name)
            else:
                given = rows.new_zeros(len(rows), agent.actions)
            if given.shape[1] != agent.actions:
                raise MarlkitError(
                    f"The policy gives {given.shape[1]} scores, and agent {agent.name!r} has "
                    f"{agent.actions} actions."
                )
            # Any other type goes to float64, which keeps the order of its scores.
            given = given if given.dtype == torch.float32 else given.double()
            scores.append(pad_to(given, self.spec.actions))
        return torch.cat(scores, 1).view(observation.mask.shape), ()

    def score(self, features: Tensor, agent: str) -> Tensor:
        """From `[rows,features]` to `[rows,actions]`."""
        weights = self.scorer.parameters() if isinstance(self.scorer, nn.Module) else ()
        dtype = next((each.dtype for each in weights if each.is_floating_point()), torch.float32)
        try:
            # A copy, because the scorer may work in place.
            given = self.scorer(features.to(self.input_device, dtype, copy=True))
            if isinstance(given, tuple | Mapping):
                raise TypeError(
                    f"it returned a {type(given).__name__}, and must return one tensor of scores. "
                    "To carry a hidden state between steps, subclass marlkit.Policy."
                )
            scores = torch.as_tensor(given, device=features.device)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise MarlkitError(
                f"The policy failed to score the {features.shape[1]} features of agent {agent!r}: "
                f"{error}"
            ) from error
        if scores.ndim != 2 or len(scores) != len(features):
            raise MarlkitError(
                f"The policy must map [rows, features] to [rows, actions]. From "
                f"{list(features.shape)} it gave {list(scores.shape)}."
            )
        return scores


def plain_policy_for(scorer: Scorer, observations: ByAgent, infos: ByAgent | None) -> PlainPolicy:
    """Without an environment to ask, the sizes come from the observations and the scorer."""
    check_by_agent(observations)
    agents, trial = [], PlainPolicy(scorer, TeamSpec((), 0))
    for agent, observation in observations.items():
        content = without_mask(observation)
        path: tuple[str, ...] = ()
        if isinstance(content, Mapping) and len(content) == 1:
            ((key, content),) = content.items()
            path = (key,)
        content = np.asarray(content)
        if content.ndim == 0 or content.dtype.kind not in "biuf":
            raise MarlkitError(
                f"A plain module or function needs an array of numbers from agent {agent!r}."
            )
        mask = find_mask(observation, (infos or {}).get(agent))
        if mask is None:
            with acting(trial):
                features = torch.from_numpy(content.astype(np.float32).reshape(1, -1))
                mask = trial.score(features, str(agent))[0]
        agents.append(AgentSpec(str(agent), (Part(content.shape, path),), len(mask)))
    return PlainPolicy(scorer, TeamSpec(tuple(agents), 0))
