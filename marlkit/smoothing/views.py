"""What a policy can read at a node of the tree, and which nodes read the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.actions import Actions
from marlkit.core.env import NO_ACTION, Frame
from marlkit.core.observation import Observation
from marlkit.core.policy import Policy
from marlkit.core.spec import TeamSpec
from marlkit.nets.plain import PlainPolicy

_OWN = ("features", "masks", "previous_actions")


@dataclass(frozen=True, slots=True, eq=False)
class View:
    key: bytes
    """Views with equal keys give a policy the same inputs, as far back as it can remember."""
    seen: bytes
    """This step's inputs, as one record."""
    before: "View | None"
    """The step before, if the policy has memory."""


class Viewer:
    """Packs frames into views, and unpacks views into observations."""

    def __init__(self, policy: Policy, task: TeamSpec) -> None:
        self._agents, self._reads_state = task.size, policy.reads_state
        self._reactive, self._reads_actions = policy.reactive, not isinstance(policy, PlainPolicy)
        # A window limits only the observations remembered, and not the actions and rewards.
        self.remembers = bool(policy.initial_memory(1, 1))
        self.record = np.dtype(
            [
                ("step", "i8"),
                ("previous_actions", "i8", (task.size,)),
                ("previous_reward", "f4"),
                ("features", "f4", (task.size, task.features)),
                ("states", "f4", (task.state_size * policy.reads_state,)),
                ("masks", "?", (task.size, task.actions)),
            ]
        )

    def first(self, frame: Frame) -> View:
        return self.after([None], 0, np.full((1, self._agents), NO_ACTION), frame)[0]

    def after(
        self, views: Sequence[View | None], step: int, actions: Actions, frame: Frame
    ) -> list[View]:
        """The views in `frame`, which `actions [B,N]` led to from `views`, `step` steps in."""
        records = np.zeros(len(views), self.record)
        records["features"], records["masks"] = frame.features, frame.masks
        if self._reads_state:
            records["states"] = frame.states
        if self._reads_actions:
            records["previous_actions"] = actions
        if step and not self._reactive:
            records["step"], records["previous_reward"] = step, frame.rewards.sum(-1)
        return _pack(records, views if self.remembers else [None] * len(views))

    def agent_keys(self, views: Sequence[View]) -> list[bytes]:
        """`[B·N]`. Agents with equal keys have equal scores under equal noise."""
        slots = np.arange(self._agents, dtype=np.int32)
        if not self._reactive:
            return [view.key + slot.tobytes() for view in views for slot in slots]
        records = self._records(views)
        own = [records[name].reshape(len(views), self._agents, -1) for name in _OWN]
        own.append(np.tile(slots[:, None], (len(views), 1, 1)))
        joined = np.concatenate([field.view(np.uint8) for field in own], -1)
        return [digest(row) for row in joined.view(f"V{joined.shape[-1]}").ravel().tolist()]

    def covering(self, views: Sequence[View], wanted: Sequence[int]) -> list[View]:
        """As few views as show the `wanted` agents, which are numbered as in `agent_keys`."""
        rows, slots = np.divmod(wanted, self._agents)
        if not self._reactive:
            return [views[row] for row in np.unique(rows)]
        records, mixed = self._records(views), np.zeros(np.bincount(slots).max(), self.record)
        for slot in range(self._agents):
            own = rows[slots == slot]
            for name in _OWN:
                mixed[name][: len(own), slot] = records[name][own, slot]
        return _pack(mixed, [None] * len(mixed))

    def latest(self, views: Sequence[View]) -> Observation:
        """`[B,1]`"""
        return self._unpack(views, (-1, 1))

    def history(self, view: View | None) -> Observation:
        """`[1,T]`: all that the policy remembers, up to and including `view`."""
        views = []
        while view is not None:
            views.append(view)
            view = view.before
        return self._unpack(views[::-1], (1, -1))

    def _records(self, views: Sequence[View]) -> NDArray[Any]:
        return np.frombuffer(b"".join(view.seen for view in views), self.record)

    def _unpack(self, views: Sequence[View], shape: tuple[int, int]) -> Observation:
        records = self._records(views).reshape(shape)
        fields = {name: records[name].copy() for name in self.record.names or ()}
        states = fields.pop("states")
        return Observation.from_arrays(**fields, states=states if self._reads_state else None)


def _pack(records: NDArray[Any], befores: Sequence[View | None]) -> list[View]:
    rows: list[bytes] = records.view(f"V{records.itemsize}").tolist()
    return [
        View(digest(seen + (before.key if before else b"")), seen, before)
        for seen, before in zip(rows, befores, strict=True)
    ]


def digest(data: bytes) -> bytes:
    """At 256 bits, no collision is to be expected in any search."""
    return blake2b(data, digest_size=32).digest()
