"""A user's own episodes as plain arrays, padded or end to end."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.env import NO_ACTION
from marlkit.core.episodes import Shard
from marlkit.core.spec import TeamSpec
from marlkit.data.columns import Column
from marlkit.data.conversion import Recording
from marlkit.data.end_flags import EndFlags
from marlkit.data.endings import (
    before_limit,
    check_assumed_timeouts,
    endings_of,
    lengths_between,
    with_endings,
)
from marlkit.data.fields import Counts, Field, Flags, Sizes
from marlkit.data.plain_fields import SEEN_AXES


def convert_plain_fields(
    fields: dict[str, Field], limit: int | None, shared_reward: bool | None
) -> tuple[TeamSpec, list[Shard]]:
    """Divide plain arrays into episodes.

    Args:
        fields: By role, each `[steps,...]` or `[episodes,steps,...]`.
        limit: The time limit in steps, if the user gave it.
        shared_reward: See `Recording.convert`.

    Raises:
        ValueError: If the fields contradict each other or `limit`.
    """
    log = _Log(fields, limit)
    recording = log.recording()
    present = _find_present_agents(
        recording.actions.read(), _read_step_masks(recording.masks), recording.no_op_means_dead
    )
    terminated, finished = log.flags.read_endings(recording.actions, present)
    is_ambiguous = not log.flags.distinguishes_timeouts
    if is_ambiguous:
        terminated &= before_limit(log.lengths, limit)
    spec, shards = replace(recording, finished=finished).convert(limit, shared_reward)
    log.check_boundaries(shards)
    has_finals = recording.has_finals and not log.has_reset_observations(terminated)
    shards = with_endings(shards, endings_of(terminated, has_finals))
    if is_ambiguous and limit is None:
        check_assumed_timeouts(shards)
    return spec, shards


class _Log:
    def __init__(self, fields: dict[str, Field], limit: int | None) -> None:
        self._fields, self._sizes = fields, Sizes()
        observations, actions = fields["observations"], fields["actions"]
        # With one feature, or one agent, just one of the two shows the axis of episodes.
        self.padded = observations.axes > 3 or (len(observations.shape) > 3 and actions.axes > 2)
        self._axes = ("episodes", "steps") if self.padded else ("steps",)
        self._actions = self._sizes.fit(actions, *self._axes, "agents")
        self.flags = EndFlags(*map(self._per_step, ("terminals", "truncations", "dones")))
        self.lengths = self._given_lengths() if "lengths" in fields else self._marked_lengths(limit)

    def recording(self) -> Recording:
        seen = {role: self._seen(role) for role in SEEN_AXES if role in self._fields}
        rewards = self._sizes.fit_team_or_agents(self._fields["rewards"], *self._axes)
        masks = seen.get("masks")
        return Recording(
            seen["observations"],
            Column(self._actions, self.lengths, self.padded),
            Column(rewards, self.lengths, self.padded),
            masks,
            seen.get("states"),
            no_op_means_dead=masks is not None and _is_no_op_alone(masks.flags()),
        )

    def check_boundaries(self, shards: list[Shard]) -> None:
        """Raise if the steps show that an episode ends before the step that `lengths` says."""
        last_steps = self.lengths.cumsum() - 1
        if self._discontinuities.any():
            is_interior = self._discontinuities.copy()
            is_interior[last_steps] = False
            Column(self._fields["next_observations"], self.lengths, self.padded).refuse(
                "differs from the observations of the next step, and no episode ends there",
                is_interior,
                fix="Put the steps in order, and mark every episode's end",
            )
        if "lengths" in self._fields:
            return
        is_empty, is_zero = map(np.concatenate, zip(*map(_inspect_last_steps, shards), strict=True))
        if self.padded and any(shard.features.any() for shard in shards):
            is_empty |= is_zero & ~self.flags.find_marks(self._stored_presence).any(1)
        is_padding = np.zeros(self.lengths.sum(), np.bool_)
        is_padding[last_steps] = is_empty
        Column(self._actions, self.lengths, self.padded).refuse(
            "has padding as the last step of an episode",
            is_padding,
            fix="Add lengths" if self.padded else "Remove the steps between episodes",
        )

    def has_reset_observations(self, terminated: Flags) -> bool:
        """Whether `next_observations` has the next episode's first row at every truncation.

        An environment that resets itself returns that row, which must not be bootstrapped from.
        """
        last_steps = (self.lengths.cumsum() - 1)[:-1][~terminated[:-1]]
        if self._next_mismatches is None or not len(last_steps):
            return False
        observations = self._fields["observations"].read()
        is_constant = (observations == observations[0]).all()
        return not (is_constant or self._next_mismatches[last_steps].any())

    def _per_step(self, role: str) -> Field | None:
        field = self._fields.get(role)
        return field and self._sizes.fit_team_or_agents(field, *self._axes)

    def _given_lengths(self) -> Counts:
        field, steps = self._sizes.fit(self._fields["lengths"], "episodes"), self._sizes["steps"]
        given = field.read().astype(np.float64)
        valid = (given >= 1) & (given <= steps) & (given == np.floor(given))
        if not valid.all():
            raise ValueError(
                f"{field.name} is not a whole number from 1 to {steps}, in episode {valid.argmin()}"
            )
        if not self.padded and given.sum() != steps:
            raise ValueError(
                f"{field.name} adds up to {given.sum():.0f}, and there are {steps} steps"
            )
        return given.astype(np.int64)

    def _marked_lengths(self, limit: int | None) -> Counts:
        steps, marks = self._sizes["steps"], self.flags.find_marks(self._stored_presence)
        if self.padded:
            is_new_mark = marks & np.insert(~marks[:, :-1], 0, True, axis=1)
            if (has_several := is_new_mark.sum(1) > 1).any():
                raise ValueError(
                    f"{self.flags.names} ends several episodes in row {has_several.argmax()}. Give "
                    "each episode its own row, or concatenate the rows to [steps, agents, ...]"
                )
            return np.where(marks.any(1), marks.argmax(1) + 1, steps)
        if marks.any() and self.flags.marks_timeouts:
            return lengths_between(marks)
        # D4RL's `qlearning_dataset` drops the timeouts, so only a discontinuity shows them.
        # In shuffled transitions most steps have one, and `check_boundaries` refuses those.
        if 2 * (self._discontinuities & ~marks).sum() <= (~marks).sum():
            marks = marks | self._discontinuities
        if not marks.any() and not limit:
            unset = f": {self.flags.names} is never set for the team" if self.flags.fields else ""
            raise ValueError(
                f"nothing marks where its episodes end{unset}. Add lengths, terminals or dones, or "
                "give episode_length (--episode-length)"
            )
        runs = lengths_between(marks)
        if not limit:
            return runs
        if not marks.any() and steps % limit:
            raise ValueError(f"its {steps} steps do not divide into episodes of {limit}")
        # Time-outs are unmarked, so they come every `limit` steps after a mark.
        since_mark = np.arange(1, steps + 1) - np.repeat(runs.cumsum() - runs, runs)
        return lengths_between(marks | (since_mark % min(limit, steps) == 0))

    @cached_property
    def _stored_presence(self) -> Flags:
        """`[...,N]`, the agents that act in each stored step. The values are not yet checked."""
        actions, legal = self._actions.read(), None
        # End to end, masks with a final row cannot be aligned until the lengths are known.
        if (masks := self._fields.get("masks")) and masks.dtype.kind in "biuf":
            if self.padded and masks.shape[1:2] == (actions.shape[1] + 1,):
                masks = Field.of(masks.name, masks.read()[:, :-1])
            if masks.shape[: actions.ndim] == actions.shape:
                legal = masks.read().reshape(*actions.shape, -1) != 0
        return _find_present_agents(actions, legal, legal is not None and _is_no_op_alone(legal))

    @cached_property
    def _next_mismatches(self) -> Flags | None:
        """`[steps-1,N]`, true where `next_observations` is not the next row of `observations`."""
        observations, following = map(self._fields.get, ("observations", "next_observations"))
        if self.padded or not (observations and following) or observations.shape != following.shape:
            return None
        pair = [
            self._sizes.fit(field, "steps", *SEEN_AXES["observations"]).read()
            for field in (observations, following)
        ]
        dtype = min((array.dtype for array in pair), key=lambda dtype: dtype.itemsize)
        current, successor = (array.astype(dtype, copy=False) for array in pair)
        return np.asarray((current[1:] != successor[:-1]).any(-1))

    @cached_property
    def _discontinuities(self) -> Flags:
        """`[steps]`, true where an agent that continues does not see its `next_observations`."""
        if self._next_mismatches is None:
            return np.zeros(self._sizes["steps"], np.bool_)
        present = self._stored_presence
        continues = (present & ~self.flags.any_set)[:-1] & present[1:]
        return np.append((self._next_mismatches & continues).any(-1), False)

    def _seen(self, role: str) -> Column:
        """Its final rows may be in the field itself, in `final_ROLE`, or in `next_ROLE`."""
        field, row_axes, lengths = self._fields[role], SEEN_AXES[role], self.lengths
        with_finals = self._sizes["steps"] + (1 if self.padded else len(lengths))
        extra_row = field.shape[self.padded :][:1] == (with_finals,)
        axes = (*self._axes[:-1], "rows") if extra_row else self._axes
        column = Column(self._sizes.fit(field, *axes, *row_axes), lengths, self.padded, extra_row)
        sources = []
        if finals := self._fields.get(f"final_{role}"):
            finals = self._sizes.fit(finals, "episodes", *row_axes)
            if finals.shape[0] != len(lengths):
                raise ValueError(
                    f"{finals.name} has {finals.shape[0]} episodes, not {len(lengths)}"
                )
            sources.append(finals)
        if following := self._fields.get(f"next_{role}"):
            following = self._sizes.fit(following, *self._axes, *row_axes)
            rows = Column(following, lengths, self.padded).read()
            sources.append(Field.of(following.name, rows[lengths.cumsum() - 1]))
        if extra_row and sources:
            sources.append(Field.of(field.name, column.read()[(lengths + 1).cumsum() - 1]))
        for other in sources[1:]:
            if not np.allclose(sources[0].read(), other.read(), equal_nan=True):
                raise ValueError(
                    f"{sources[0].name} and {other.name} have different final rows. Remove one"
                )
        return replace(column, finals=sources[0]) if sources and not extra_row else column


def _inspect_last_steps(shard: Shard) -> tuple[Flags, Flags]:
    """`[E]` each: whether an episode's last step has no agent, and whether it is all zeros."""
    last_steps = shard.lengths.cumsum() - 1
    actions, rewards = shard.actions[last_steps], shard.rewards[last_steps]
    features = shard.features[last_steps + np.arange(len(last_steps))]
    is_zero = ~(features.any((1, 2)) | actions.any(-1) | (rewards != 0))
    return np.asarray((actions == NO_ACTION).all(-1)), is_zero


def _read_step_masks(masks: Column | None) -> Flags | None:
    """`[T,N,A]`, without the final rows."""
    if masks is None:
        return None
    legal = masks.flags()
    return np.delete(legal, (masks.lengths + 1).cumsum() - 1, axis=0) if masks.has_finals else legal


def _find_present_agents(
    actions: NDArray[Any], legal: Flags | None, no_op_means_dead: bool
) -> Flags:
    """`[...,N]`, given `actions [...,N]` and the masks `legal [...,N,A]`."""
    has_choice = True if legal is None else legal[..., int(no_op_means_dead) :].any(-1)
    return np.asarray((actions != NO_ACTION) & has_choice)


def _is_no_op_alone(legal: Flags) -> bool:
    """As in SMAC, where only the dead may take action 0."""
    others = legal[..., 1:].any(-1)
    return bool(others.any() and not (legal[..., 0] & others).any())
