"""PyMARL's agent as a policy. It is the built-in network of two layers, with unscaled inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import ClassVar, NoReturn

import torch
from torch import Tensor

from marlkit.core.errors import MarlkitError
from marlkit.core.policy import Policy
from marlkit.core.policy_file import save_policy
from marlkit.core.spec import TeamSpec
from marlkit.nets.actor import NetworkPolicy
from marlkit.nets.config import NetworkConfig

Weights = dict[str, Tensor]

IMPORTED = "pymarl/agent.th"
"""Stands for the algorithm in a policy file."""
INPUTS = ("obs", "last_action", "agent_id")
LAYOUTS = (INPUTS, ("obs", "last_action"), ("obs", "agent_id"), ("obs",))
DEFAULT_LAYOUTS = {True: (INPUTS, ("obs", "agent_id")), False: (INPUTS, ("obs",))}
"""PyMARL's and EPyMARL's, by whether the agents share one network."""


@dataclass(frozen=True, kw_only=True)
class ImportedConfig(NetworkConfig):
    logits: bool = False


class ImportedPolicy(NetworkPolicy):
    """An agent.th that knows its team."""

    Config: ClassVar[type[ImportedConfig]] = ImportedConfig
    config: ImportedConfig

    def __init__(self, spec: TeamSpec, config: ImportedConfig | None = None) -> None:
        super().__init__(spec, config)
        self.stochastic = self.config.logits

    def fitted_to(self, task: TeamSpec) -> Policy:
        # It never saw padding, so in a smaller task it would run, and play nonsense.
        if _sizes(task) != _sizes(self.spec):
            raise MarlkitError(
                f"The policy is for {_sizes(self.spec)}, and the environment has {_sizes(task)}."
            )
        return self

    def save(self, path: str | PathLike[str]) -> None:
        save_policy(self, path, IMPORTED, env=None)


class UnfittedPolicy(Policy):
    """An agent.th alone, whose inputs cannot be told apart until a team gives their sizes."""

    def __init__(
        self,
        name: str,
        networks: Sequence[Weights],
        *,
        shared: bool,
        inputs: tuple[str, ...] | None,
        logits: bool,
    ) -> None:
        super().__init__(TeamSpec((), 0))
        self.name, self.networks, self.shared, self.stochastic = name, networks, shared, logits
        self.layouts = LAYOUTS if inputs is None else (inputs,)
        self.register_buffer("place", torch.empty(0))

    @property
    def task(self) -> TeamSpec:
        self._ask_for_team()

    @task.setter
    def task(self, task: TeamSpec) -> None:
        """Only `fitted_to` gives it a team."""

    def save(self, path: str | PathLike[str]) -> None:
        self._ask_for_team()

    def fitted_to(self, task: TeamSpec) -> ImportedPolicy:
        inputs, first = self._inputs(task), self.networks[0]
        config = ImportedConfig(
            net="mlp" if "rnn.weight" in first else "gru",
            width=len(first["fc1.weight"]),
            layers=2,
            shared=self.shared,
            previous_action="last_action" in inputs,
            state=False,
            logits=self.stochastic,
        )
        with torch.random.fork_rng(devices=[]):
            policy = ImportedPolicy(task, config)
        for slot, (tower, network) in enumerate(zip(policy.towers, self.networks, strict=True)):
            tower.load_state_dict(self._as_tower(network, slot, task.size, "agent_id" in inputs))
        return policy.to(self.input_device).eval()

    def _inputs(self, task: TeamSpec) -> tuple[str, ...]:
        """The one layout that is as wide in `task` as the first layer."""
        first = self.networks[0]
        width, actions = first["fc1.weight"].shape[1], len(first["fc2.weight"])
        sizes = dict(zip(INPUTS, (task.features, task.actions, task.size), strict=True))
        fitting = [each for each in self.layouts if sum(map(sizes.__getitem__, each)) == width]
        agents = task.size if self.shared else len(self.networks)
        if not fitting or (agents, actions) != (task.size, task.actions):
            team = "" if self.shared else f"{agents} agents, "
            given = f" ({','.join(self.layouts[0])})" if len(self.layouts) == 1 else ""
            raise MarlkitError(
                f"{self.name} does not fit this environment: it has {team}{width} inputs{given} "
                f"and {actions} actions, and the environment has {_sizes(task)}. "
                "Use the environment that it learned in."
            )
        if len(fitting) > 1:
            raise MarlkitError(
                f"{self.name} reads either the last action or the agent's id, which are both "
                f"{task.size} wide here. Say which: --inputs obs,last_action or --inputs "
                "obs,agent_id (inputs=... in load_policy)."
            )
        if len(self.layouts) > 1 and fitting[0] not in DEFAULT_LAYOUTS[self.shared]:
            layout = ",".join(fitting[0])
            raise MarlkitError(
                f"{self.name} fits this environment only with the inputs {layout}, the default of "
                "neither PyMARL nor EPyMARL, so it may be for another environment. If it was "
                f"trained with these, pass --inputs {layout} (inputs=... in load_policy)."
            )
        return fitting[0]

    def _as_tower(self, network: Weights, slot: int, agents: int, reads_id: bool) -> Weights:
        """A shared tower always reads the agent's id, and an agent's own tower never does."""
        weight, bias = network["fc1.weight"], network["fc1.bias"]
        if self.shared and not reads_id:
            weight = torch.cat([weight, torch.zeros(len(weight), agents)], 1)
        elif reads_id and not self.shared:
            weight, bias = weight[:, :-agents], bias + weight[:, slot - agents]
        body = "body.layers.0" if "rnn.weight" in network else "body.cell"
        renamed = {
            name.replace("fc1", "embed").replace("rnn", body).replace("fc2", "head"): tensor
            for name, tensor in network.items()
        }
        return renamed | {"embed.weight": weight, "embed.bias": bias}

    def _ask_for_team(self) -> NoReturn:
        raise MarlkitError(f"{self.name} does not name its team. Use load_policy(path, env=...).")


def _sizes(team: TeamSpec) -> str:
    return f"{team.size} agents, {team.features} observation features and {team.actions} actions"
