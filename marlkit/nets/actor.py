"""The policy that the built-in algorithms train."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from marlkit.core.batch import Batch
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation, without_repeats
from marlkit.core.policy import Memory, Policy
from marlkit.core.spec import Part, TeamSpec
from marlkit.nets.config import NetworkConfig
from marlkit.nets.return_to_go import ReturnToGo
from marlkit.nets.scaling import InputScaler, pad_to
from marlkit.nets.tower import Tower


class NetworkPolicy(Policy):
    """An MLP, a GRU or a transformer, shared by the agents or one for each."""

    Config: ClassVar[type[NetworkConfig]] = NetworkConfig
    config: NetworkConfig
    aligns = True

    def __init__(self, spec: TeamSpec, config: NetworkConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.reads_state, self.reads_reward = config.state, config.return_to_go
        # Of the actor's features, followed by the state if it reads that.
        self.scaler = InputScaler(spec.features + config.state * spec.state_size)
        self.return_to_go = ReturnToGo() if config.return_to_go else None
        labels = config.previous_action * spec.actions + config.shared * spec.size
        self.towers = nn.ModuleList(
            Tower(self.scaler.width, labels + config.return_to_go, spec.actions, config, parts)
            for parts in _parts_by_tower(spec, config.shared)
        )

    @property
    def window(self) -> int | None:
        return None if self.return_to_go else self._towers[0].body.window

    @property
    def replay_steps(self) -> int | None:
        return self.window if self._is_plain else None

    @property
    def input_device(self) -> torch.device:
        return self.scaler.scale.device

    @property
    def reactive(self) -> bool:
        config = self.config
        return self._is_plain and config.net == "mlp" and not (config.state or self.reads_reward)

    def initial_memory(self, episodes: int, agents: int) -> Memory:
        own = self._towers[0].body.initial_memory(episodes, agents)
        return (*own, self.scaler.scale.new_zeros(episodes, agents)) if self.return_to_go else own

    def check_room_for(self, task: TeamSpec, *, with_state: bool) -> None:
        super().check_room_for(task, with_state=with_state)
        for slot, (ours, theirs) in enumerate(zip(self.spec.agents, task.agents, strict=False)):
            room, needed = ([part.shape for part in agent.parts] for agent in (ours, theirs))
            if self._towers[0 if self.config.shared else slot].images and room != needed:
                raise MarlkitError(
                    f"The policy does not fit this environment: it reads images of shape {room}, "
                    f"and agent {theirs.name!r} sees {needed}."
                )

    def leave_room(self, tasks: Sequence[TeamSpec]) -> None:
        spec, config = self.spec, self.config
        features, states = self.used_columns(tasks)
        used = [features, states] if config.state else [features]
        if config.previous_action:
            used.append(torch.arange(spec.actions) < max(task.actions for task in tasks))
        if config.shared:
            used.append(torch.arange(spec.size) < max(task.size for task in tasks))
        for tower in self._towers:
            tower.ignore_inputs_but(torch.cat([*used, torch.ones(int(config.return_to_go))]))

    def observe(self, batch: Batch) -> None:
        self.scaler.update(self._features(batch.observation)[batch.acted])
        if self.return_to_go:
            self.return_to_go.observe(batch.observation)

    def in_hindsight(self, batch: Batch) -> Batch:
        if self.return_to_go is None:
            return batch
        return replace(batch, observation=self.return_to_go.in_hindsight(batch.observation))

    def forward(self, observation: Observation, memory: Memory) -> tuple[Tensor, Memory]:
        earned: Memory = ()
        if self.return_to_go:
            memory, earned = memory[:-1], memory[-1:]
        features, labels = self._features(observation), self._labels(observation, *earned)
        if self.config.shared and not self.return_to_go:
            # The usual case, without the slicing below, which costs as much as a small layer.
            scores, memory = self._towers[0](
                features, self.scaler, labels, observation.step, memory
            )
            return scores[..., : observation.mask.shape[-1]], memory
        results = [
            tower(
                features[:, :, slots],
                self.scaler,
                None if labels is None else labels[:, :, slots],
                observation.step,
                tuple(tensor[:, slots] for tensor in memory),
            )
            for tower, slots in self._shares(features.shape[2])
        ]
        shares, memories = zip(*results, strict=True)
        memory = tuple(_joined(parts, 1) for parts in zip(*memories, strict=True))
        earned = tuple(each + observation.previous_reward.sum(1, keepdim=True) for each in earned)
        return _joined(shares, 2)[..., : observation.mask.shape[-1]], memory + earned

    def scores(self, observation: Observation) -> Tensor:
        return self.network_scores(observation) if self._is_plain else super().scores(observation)

    def network_scores(self, observation: Observation) -> Tensor:
        """What `scores` would be if no subclass changed `forward`."""
        features, labels = self._features(observation), self._labels(observation)
        scores = [
            tower.from_start(
                features[:, :, slots],
                self.scaler,
                None if labels is None else labels[:, :, slots],
                observation.step,
                observation.present[:, :, slots],
            )
            for tower, slots in self._shares(features.shape[2])
        ]
        return _joined(scores, 2)[..., : observation.mask.shape[-1]]

    @property
    def _towers(self) -> Sequence[Tower]:
        return cast(Sequence[Tower], self.towers)

    @property
    def _is_plain(self) -> bool:
        return type(self).forward is NetworkPolicy.forward

    def _shares(self, agents: int) -> list[tuple[Tower, slice]]:
        """Each tower, and the agents that it serves."""
        if self.config.shared:
            return [(self._towers[0], slice(None))]
        return [(self._towers[slot], slice(slot, slot + 1)) for slot in range(agents)]

    def _features(self, observation: Observation) -> Tensor:
        features = self.aligned_features(observation.features)
        if observation.state is None or not self.config.state:
            return features
        state = self.aligned_states(observation.state)
        return torch.cat([pad_to(features, self.spec.features), state], -1)

    def _labels(self, observation: Observation, earned: Tensor | None = None) -> Tensor | None:
        """The previous action and the agent's id, one-hot, and then the return-to-go."""
        previous = observation.previous_actions[..., None]
        previous = previous if self.return_to_go else without_repeats(previous)
        actions = self.config.previous_action * self.spec.actions
        ids = self.config.shared * self.spec.size
        if not (actions or ids or self.return_to_go):
            return None
        shape = (*previous.shape[:3], actions + ids + self.config.return_to_go)
        labels = self.scaler.scale.new_zeros(shape)
        if actions:
            labels.scatter_(-1, previous.clamp(min=0), (previous >= 0).to(labels.dtype))
        if ids:
            labels.diagonal(actions, 2, 3).fill_(1)
        if self.return_to_go:
            labels[..., -1:] = self.return_to_go(observation, earned)
        return labels


def _parts_by_tower(spec: TeamSpec, shared: bool) -> list[tuple[Part, ...]]:
    each = [agent.parts for agent in spec.agents]
    # Agents that see different things can share a tower only as flat features.
    return each if not shared else [each[0] if len(set(each)) == 1 else ()]


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), axis)
