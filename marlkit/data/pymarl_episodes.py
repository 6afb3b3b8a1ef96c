"""PyMARL's episodes in HDF5 or .npz: padded to the time limit, with one row more for the end."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from marlkit.core.env import UNDECIDED
from marlkit.core.episodes import Ending, Shard
from marlkit.core.spec import TeamSpec
from marlkit.data.array_files import open_array_file
from marlkit.data.battles import sides_standing
from marlkit.data.columns import Column
from marlkit.data.conversion import Recording
from marlkit.data.endings import endings_of, with_endings
from marlkit.data.fields import (
    Counts,
    Field,
    FieldOpeners,
    Flags,
    Sizes,
    check_piece,
    check_same_team,
    check_total,
    reading,
)

ROW_AXES = {
    "obs": ("agents", "features"),
    "state": ("state features",),
    "avail_actions": ("agents", "actions"),
    "actions": ("agents",),
    "reward": (),
    "terminated": (),
    "filled": (),
}


def read_pymarl_episodes(files: Sequence[Path], limit: int | None) -> tuple[TeamSpec, list[Shard]]:
    """The episodes of one dataset's parts. Every size is checked before any array is read."""
    parts, total = {}, 0
    for file in files:
        with open_array_file(file) as openers:
            fields, parts[file] = _declared(openers)
            total += sum(field.bytes for field in fields.values())
    check_same_team(parts.items())
    with reading(files[0] if len(files) == 1 else files[0].parent):
        check_total(total)
    horizon = limit or max(sizes["rows"] for sizes in parts.values()) - 1
    converted = [_read_part(file, horizon) for file in files]
    return converted[0][0], [shard for _, shards in converted for shard in shards]


def _declared(openers: FieldOpeners) -> tuple[dict[str, Field], Sizes]:
    for name in ROW_AXES:
        if name not in openers:
            raise ValueError(f"it has no field {name}")
    sizes = Sizes()
    fields = {
        name: sizes.fit(openers[name](), "episodes", "rows", *axes)
        for name, axes in ROW_AXES.items()
    }
    check_piece("an episode", sum(field.bytes for field in fields.values()) // sizes["episodes"])
    return fields, sizes


def _read_part(file: Path, horizon: int) -> tuple[TeamSpec, list[Shard]]:
    with open_array_file(file) as openers:
        fields, _ = _declared(openers)
        lengths = _lengths(fields["filled"])

        def seen(name: str) -> Column:
            return Column(fields[name], lengths, padded=True, extra_row=True)

        flags, last_steps = seen("terminated").flags(), np.cumsum(lengths + 1) - 2
        flagged = flags[last_steps]
        flags[last_steps] = False
        seen("terminated").refuse("is off the last step", flags)
        spec, shards = Recording(
            observations=seen("obs"),
            actions=Column(fields["actions"], lengths, padded=True),
            rewards=Column(fields["reward"], lengths, padded=True),
            masks=seen("avail_actions"),
            states=seen("state"),
        ).convert(horizon)
    return spec, _with_outcomes(spec, shards, flagged, lengths == horizon)


def _lengths(field: Field) -> Counts:
    episodes, rows = field.shape
    column = Column(field, np.full(episodes, rows), padded=True)
    filled = column.flags().reshape(episodes, rows)
    lengths: Counts = filled.sum(1) - 1
    column.refuse("has a gap", (filled != (np.arange(rows) <= lengths[:, None])).ravel())
    column.refuse("marks no step", (lengths < 1).repeat(rows))
    return lengths


def _with_outcomes(
    spec: TeamSpec, shards: list[Shard], flagged: Flags, at_limit: Flags
) -> list[Shard]:
    """`terminated` is set at a time-out too, so it cannot decide an ending alone."""
    ends = []
    for shard in shards:
        rows = shard.starts + np.arange(len(shard.lengths))
        finals = rows + shard.lengths
        ends.append((shard.states[rows], shard.states[finals], shard.masks[finals].any(-1)))
    first, last, survivors = map(np.concatenate, zip(*ends, strict=True))
    standing = sides_standing(spec, first, last, survivors)
    if standing is None:
        over = flagged & ~(at_limit & survivors.any(-1))
        return with_endings(shards, endings_of(over, has_finals=True))
    allies, enemies = standing
    over = ~(allies & enemies)
    # After a protocol error, SMAC ends the episode and shows the row before once more.
    aborted = flagged & ~over & ~at_limit
    return with_endings(
        shards,
        np.where(aborted, Ending.TRUNCATED_UNSEEN, endings_of(over, has_finals=True)),
        np.where(over | at_limit, allies & ~enemies, UNDECIDED),
    )
