"""Named blocks of features, which keep a feature in one column from task to task."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from marlkit.core.errors import MarlkitError
from marlkit.core.options import Natural


@dataclass(frozen=True)
class Block:
    """`count` things of one kind, such as enemies, one after another with the same `fields`."""

    name: str
    count: Natural
    fields: tuple[str, ...]
    first_action: Natural | None = None
    """If the last actions each aim at one of the things, in order: the first of those actions."""

    @property
    def width(self) -> int:
        return self.count * len(self.fields)


Blocks = tuple[Block, ...]


def width_of(blocks: Blocks) -> int:
    return sum(block.width for block in blocks)


def check_blocks(blocks: Blocks, width: int, what: str) -> None:
    if blocks and width_of(blocks) != width:
        raise MarlkitError(
            f"The blocks of {what} cover {width_of(blocks)} features, and it has {width}."
        )
    for names in ([block.name for block in blocks], *(block.fields for block in blocks)):
        if len(set(names)) < len(names):
            raise MarlkitError(f"The blocks of {what} repeat a name among {', '.join(names)}.")


def merge_blocks(layouts: Sequence[Blocks]) -> Blocks:
    """Blocks with room for each of `layouts`; none unless they all have some."""
    merged: dict[str, Block] = {}
    for block in (block for layout in layouts for block in layout):
        known = merged.get(block.name, block)
        fields = tuple(dict.fromkeys(known.fields + block.fields))
        first_action = block.first_action if block.first_action == known.first_action else None
        merged[block.name] = Block(block.name, max(known.count, block.count), fields, first_action)
    return tuple(merged.values()) if all(layouts) else ()


@lru_cache(256)
def columns_in(room: Blocks, blocks: Blocks) -> tuple[int, ...]:
    """Where each feature of `blocks` stands among those of `room`."""
    columns = {feature: column for column, feature in enumerate(_features(room))}
    try:
        return tuple(columns[feature] for feature in _features(blocks))
    except KeyError as error:
        name, number, field = error.args[0]
        raise MarlkitError(
            f"The policy does not fit this environment: it has no room for {field!r} of {name} "
            f"{number + 1}. Train it with room=[ENV] (--room ENV)."
        ) from None


def _features(blocks: Blocks) -> list[tuple[str, int, str]]:
    return [(b.name, n, field) for b in blocks for n in range(b.count) for field in b.fields]
