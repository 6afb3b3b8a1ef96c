"""Which actions an attacker may be able to force at the tree's nodes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from cachetools import LRUCache
from scipy.special import ndtri
from torch import Tensor

from marlkit.core.actions import Masks, count_greedy_actions
from marlkit.core.env import NO_ACTION
from marlkit.core.observation import Observation
from marlkit.core.policy import Memory, memory_bytes
from marlkit.smoothing.bank import Bank
from marlkit.smoothing.bounds import Floats, closing_margin, lower_bound, stays_closed, upper_bound
from marlkit.smoothing.radii import rounding
from marlkit.smoothing.stopping import Rows, count_until_proved
from marlkit.smoothing.terms import Terms
from marlkit.smoothing.views import View, Viewer

ENTRY_BYTES = 500
"""What Python adds to each entry of a cache."""


@dataclass(frozen=True)
class Level:
    """What one bound covers: a radius, and the ideal policy or the deployed vote."""

    radius: float
    deployed: bool = False

    def is_within(self, other: "Level") -> bool:
        """Whether every action that is open here is open at `other`."""
        return self.radius <= other.radius and self.deployed <= other.deployed


@dataclass
class Gate(ABC):
    """Samples what an agent sees once. Its margins are Φ⁻¹ of bounds on how its actions score.

    Noise does not depend on the node, so whatever a cache forgets comes out the same.
    """

    bank: Bank
    terms: Terms
    delta: float
    cache_bytes: float
    tick: Callable[[], None]

    def __post_init__(self) -> None:
        self.viewer = Viewer(self.bank.policy, self.bank.task)
        self.samples_drawn = 0
        self._margins: LRUCache[bytes, Floats] = LRUCache(
            self.cache_bytes / 8, lambda margins: margins.nbytes + ENTRY_BYTES
        )
        self._memories: LRUCache[tuple[bytes, int], Memory] = LRUCache(
            self.cache_bytes * 7 / 8, lambda memory: memory_bytes(memory) + ENTRY_BYTES
        )

    @abstractmethod
    def measure(self, views: Sequence[View], masks: Masks, slack: Floats) -> tuple[Floats, Floats]:
        """The least margin `[B,N]` of the leading action, and the largest `[B,N,A]` of each."""

    def open(self, views: Sequence[View], step: int, level: Level) -> Masks:
        """`[B,N,A]`: the legal actions that are not ruled out, `step` steps in."""
        margins = self._margins_of(views)
        lead, slack, rivals = margins[..., :1], margins[..., 1:2], margins[..., 2:]
        shift = self.shift(level.radius, step) + slack
        if level.deployed:
            closed = stays_closed(lead - shift, rivals + shift, self.terms.votes, self.stray)
        else:
            closed = lead - shift > rivals + shift
        return np.asarray(~closed & ~np.isnan(rivals))

    @property
    def stray(self) -> float:
        """The chance that a deployed vote goes to one closed action."""
        return self.terms.beta / self.bank.task.actions

    def shift(self, radius: float, step: int) -> float:
        """How many standard deviations `radius` a step adds up to, over the remembered steps."""
        return radius * math.sqrt(self.terms.remembered(step + 1)) / self.terms.sigma

    def tally(
        self,
        views: Sequence[View],
        chunk: range,
        add_up: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """`add_up` over one chunk's samples at each of `views`, giving `[B,N,A]`."""
        totals = []
        for rows in self.bank.groups(len(views), chunk):
            self.tick()
            group = views[rows]
            latest = self.viewer.latest(group)
            scores, memory = self.bank.score(latest, chunk, self._memory_before(group, chunk))
            totals.append(add_up(scores, latest.mask.to(scores.device))[:, 0])
            if memory and memory_bytes(memory) + ENTRY_BYTES < self._memories.maxsize:
                for row, view in enumerate(group):
                    own = tuple(tensor[row :: len(group)].clone() for tensor in memory)
                    self._memories[view.key, chunk.start] = own
        self.samples_drawn += len(views) * len(chunk)
        return torch.cat(totals)

    def _margins_of(self, views: Sequence[View]) -> Floats:
        """`[B,N,2+A]`: the lead, the slack for rounding, and each action, or NaN if illegal."""
        keys = self.viewer.agent_keys(views)
        places = {key: place for place, key in enumerate(keys)}
        known = {key: self._margins[key] for key in places if key in self._margins}
        if wanted := [place for key, place in places.items() if key not in known]:
            new = self.viewer.covering(views, wanted)
            latest = self.viewer.latest(new)
            masks, slack = latest.mask.numpy()[:, 0], self._slack(new, latest)
            lead, rivals = self.measure(new, masks, slack)
            joined = np.concatenate(np.dstack([lead, slack, np.where(masks, rivals, np.nan)]))
            for key, margins in zip(self.viewer.agent_keys(new), joined, strict=True):
                known[key] = self._margins[key] = margins.copy()
        return np.array([known[key] for key in keys]).reshape(len(views), self.bank.task.size, -1)

    def _slack(self, views: Sequence[View], latest: Observation) -> Floats:
        seen = map(self.viewer.history, views) if self.viewer.remembers else [latest]
        norms = [rounding(history, self.terms.window)[:, -1] for history in seen]
        return np.concatenate(norms) / self.terms.sigma

    def _memory_before(self, views: Sequence[View], chunk: range) -> Memory:
        if views[0].before is None:
            return self.bank.initial_memory(chunk, len(views))
        memories = []
        for view in views:
            assert view.before is not None
            memory = self._memories.get((view.before.key, chunk.start))
            if memory is None:
                self.tick()
                _, memory = self.bank.count_chunk(self.viewer.history(view.before), chunk, None)
            memories.append(memory)
        return tuple(torch.stack(parts, 1).flatten(0, 1) for parts in zip(*memories, strict=True))


@dataclass
class VoteGate(Gate):
    """Bounds how often each action wins. It stops early where that closes all but one."""

    levels: Sequence[Level]
    """Those that early stopping must settle."""

    def measure(self, views: Sequence[View], masks: Masks, slack: Floats) -> tuple[Floats, Floats]:
        def count(rows: Rows, chunk: range) -> Tensor:
            chosen = [views[row] for row in rows]
            return self.tally(chosen, chunk, count_greedy_actions)

        step = int(self.viewer.latest(views[:1]).step)
        # A little more, so that rounding cannot reopen what the test closed.
        enough = max(self._closing(level, step) for level in self.levels) + slack + 1e-6
        counts, proved = count_until_proved(count, self.bank.chunks, masks, enough, self.delta)
        lead = ndtri(lower_bound(counts.max(-1), self.bank.size, self.delta))
        rivals = ndtri(upper_bound(counts, self.bank.size, self.delta))
        is_proved = proved[..., None] == np.arange(masks.shape[-1])
        stopped, forced = proved != NO_ACTION, masks.sum(-1) == 1
        rivals = np.where(stopped[..., None], -enough[..., None], rivals)
        rivals[is_proved | forced[..., None]] = np.inf
        return np.where(stopped, enough, lead), rivals

    def _closing(self, level: Level, step: int) -> float:
        """The margin at which the leading action closes all others."""
        vote = closing_margin(self.terms.votes, self.stray) if level.deployed else 0
        return self.shift(level.radius, step) + vote
