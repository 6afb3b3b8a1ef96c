"""Episodes padded to one length, as a loss sees them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from marlkit.core.env import NO_ACTION
from marlkit.core.episodes import Ending, Episode
from marlkit.core.observation import Observation


@dataclass(frozen=True)
class Batch:
    """B episodes in T rows. An episode's last step is followed by its final observation."""

    observation: Observation
    states: Tensor
    """[B,T,S]"""
    actions: Tensor
    """[B,T,N], with NO_ACTION where the agent did not act."""
    rewards: Tensor
    """[B,T], the team's reward for the actions in the same row."""
    played: Tensor
    """[B,T], true for a step, and false for a final observation and for padding."""
    terminal: Tensor
    """[B,T], true for the step that terminated its episode."""
    targets: Mapping[str, Tensor]
    """[B,T,...] each: whatever `Algorithm.prepare` worked out."""

    @classmethod
    def pad(cls, episodes: Sequence[Episode], *, reads_state: bool) -> "Batch":
        first = episodes[0]
        shape = (len(episodes), max(len(episode.features) for episode in episodes))
        features = np.zeros(shape + first.features.shape[1:], np.float32)
        masks = np.zeros(shape + first.masks.shape[1:], np.bool_)
        states = np.zeros(shape + first.states.shape[1:], np.float32)
        # One more row in front: shifted views then give the previous actions and reward.
        actions = np.full((shape[0], shape[1] + 1, masks.shape[2]), NO_ACTION)
        rewards = np.zeros((shape[0], shape[1] + 1), np.float32)
        played, terminal = np.zeros(shape, np.bool_), np.zeros(shape, np.bool_)
        for row, episode in enumerate(episodes):
            steps = episode.known_steps
            features[row, : steps + 1] = episode.features[: steps + 1]
            masks[row, : steps + 1] = episode.masks[: steps + 1]
            states[row, : steps + 1] = episode.states[: steps + 1]
            actions[row, 1 : steps + 1] = episode.actions[:steps]
            rewards[row, 1 : steps + 1] = episode.rewards[:steps]
            played[row, :steps] = True
            terminal[row, steps - 1] = episode.ending == Ending.TERMINATED
        step = np.tile(np.arange(shape[1]), (shape[0], 1))
        observation = Observation.from_arrays(
            features, masks, step, actions[:, :-1], rewards[:, :-1], states if reads_state else None
        )
        return cls(
            observation,
            torch.from_numpy(states),
            torch.from_numpy(actions[:, 1:]),
            torch.from_numpy(rewards[:, 1:]),
            torch.from_numpy(played),
            torch.from_numpy(terminal),
            targets={},
        )

    @property
    def acted(self) -> Tensor:
        """[B,T,N]"""
        return self.actions != NO_ACTION

    @property
    def valued(self) -> Tensor:
        """[B,T], true for a step, and for a final observation that a return bootstraps from."""
        goes_on = self.played & ~self.terminal
        return self.played | goes_on.roll(1, 1)

    def with_targets(self, **targets: Tensor) -> "Batch":
        return replace(self, targets=targets)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Apply one change, along B or T, to every tensor."""
        return Batch(
            self.observation.map(change),
            change(self.states),
            change(self.actions),
            change(self.rewards),
            change(self.played),
            change(self.terminal),
            {name: change(target) for name, target in self.targets.items()},
        )

    def to(self, device: torch.device) -> "Batch":
        return self if self.played.device == device else self.map(lambda tensor: tensor.to(device))

    def select(self, rows: Tensor) -> "Batch":
        rows = rows.to(self.played.device)
        return self.map(lambda tensor: tensor.index_select(0, rows))

    def single_steps(self) -> "Batch":
        """Each step as a row of its own, for networks without memory."""
        rows = self.played.flatten().nonzero()[:, 0]
        return self.map(lambda tensor: tensor.flatten(0, 1).index_select(0, rows).unsqueeze(1))
