"""The flags that end an episode, for the team or for each agent."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from marlkit.data.columns import Column
from marlkit.data.fields import Counts, Field, Flags


@dataclass(frozen=True)
class EndFlags:
    """Fields `[...,1 or N]`, any of which a file may lack.

    An agent's flag is set at its last step, and then either held or cleared. The episode ends at
    the step whose flags leave no agent unfinished.
    """

    terminals: Field | None = None
    truncations: Field | None = None
    dones: Field | None = None
    """Either kind of end."""

    @property
    def fields(self) -> list[Field]:
        return [field for field in (self.terminals, self.truncations, self.dones) if field]

    @property
    def names(self) -> str:
        return " or ".join(field.name for field in self.fields)

    @property
    def marks_timeouts(self) -> bool:
        """Whether a timeout has a flag. A field that is never set says nothing."""
        return is_ever_set(self.truncations) or is_ever_set(self.dones)

    @property
    def distinguishes_timeouts(self) -> bool:
        """Whether the flags tell a timeout from a termination."""
        return self.terminals is not None or is_ever_set(self.truncations)

    @cached_property
    def any_set(self) -> Flags:
        """`[...,1 or N]`, or a scalar without fields. The values are not yet checked."""
        return np.asarray(sum(np.nan_to_num(field.read()) != 0 for field in self.fields), np.bool_)

    def find_marks(self, present: Flags) -> Flags:
        """`[...]`, true where the team's episode ends, given the agents that act, `[...,N]`."""
        flags = np.broadcast_to(self.any_set, present.shape)
        return np.asarray(flags.any(-1) & _find_finished(flags, present, 0).all(-1))

    def read_endings(self, actions: Column, present: Flags) -> tuple[Flags, Flags]:
        """Check the flags against the episodes of `actions`, and interpret them.

        Args:
            actions: Gives the episodes' lengths and layout.
            present: `[T,N]`, the agents whose action and mask say that they act.

        Returns:
            `[E]`, true where the last agents end with a flag other than a truncation; and
            `[T+E,N]`, true in the steps and final rows that come after an agent's own end.

        Raises:
            ValueError: If a flag is set where the episode, or its agent, continues.
        """
        lengths = actions.lengths
        last_steps = lengths.cumsum() - 1
        first_steps = last_steps + 1 - lengths
        columns = [
            Column(field, lengths, actions.padded) if field else None
            for field in (self.terminals, self.truncations, self.dones)
        ]
        terminals, truncations, dones = arrays = [
            np.broadcast_to(column.flags() if column else False, present.shape)
            for column in columns
        ]

        def delay_one_step(values: Flags) -> Flags:
            delayed = np.roll(values, 1, axis=0)
            delayed[first_steps] = False
            return delayed

        flags = terminals | truncations | dones
        finished = _find_finished(flags, present, first_steps.repeat(lengths)[:, None])
        is_early = finished.all(-1, keepdims=True)
        is_early[last_steps] = False
        for column, array in zip(columns, arrays, strict=True):
            if column:
                column.refuse("is off the last step", array & is_early)
                column.refuse(
                    "is set for an agent that then acts",
                    delay_one_step(array) & present & ~flags,
                    fix="Give an absent agent the action -1, or store one flag for the team",
                )
        has_ended = delay_one_step(flags) & flags
        is_pending = ((present & ~has_ended) | ~delay_one_step(finished))[last_steps]
        is_over = (terminals if self.terminals else dones & ~truncations)[last_steps]
        terminated = is_over.any(-1) & (is_over | ~is_pending).all(-1)
        # In a truncated episode, only the truncated agents have a final observation.
        final_rows = has_ended[last_steps] | (is_over & ~terminated[:, None])
        return terminated, np.insert(has_ended, last_steps + 1, final_rows, axis=0)


def is_ever_set(field: Field | None) -> bool:
    return field is not None and bool((field.read() == 1).any())


def _find_finished(flags: Flags, present: Flags, first_steps: Counts | int) -> Flags:
    """`[...,T,N]`, true if an agent has not acted since its last flag, or since `first_steps`."""
    steps = np.arange(flags.shape[-2])[:, None]
    last_flag, last_action = (
        np.maximum.accumulate(np.where(each, steps, -1), axis=-2) for each in (flags, present)
    )
    return np.asarray((last_action <= last_flag) | (last_action < first_steps))
