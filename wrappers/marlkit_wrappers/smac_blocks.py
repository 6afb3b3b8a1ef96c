"""What the entries of SMAC's observations and state mean, in the game and in the simulator."""

from collections.abc import Sequence
from dataclasses import dataclass

from marlkit import Block

FIRST_ATTACK = 6
SIGHTING = ("distance", "x", "y", "health")


@dataclass(frozen=True)
class Side:
    count: int
    shields: bool
    types: Sequence[str]
    """The kinds of unit in the order of their one-hot entries, if the map has such entries."""

    @property
    def traits(self) -> tuple[str, ...]:
        return ("shield",) * self.shields + tuple(f"is {kind}" for kind in self.types)


def observation_blocks(allies: Side, enemies: Side, has_healers: bool) -> tuple[Block, ...]:
    # A healer aims the same actions at its allies.
    first_attack = None if has_healers else FIRST_ATTACK
    return (
        Block("moves", 1, ("north", "south", "east", "west")),
        Block("enemy", enemies.count, ("attackable", *SIGHTING, *enemies.traits), first_attack),
        Block("ally", allies.count - 1, ("visible", *SIGHTING, *allies.traits)),
        Block("self", 1, ("health", *allies.traits)),
    )


def state_blocks(allies: Side, enemies: Side, actions: int) -> tuple[Block, ...]:
    return (
        Block("ally", allies.count, ("health", "cooldown", "x", "y", *allies.traits)),
        Block("enemy", enemies.count, ("health", "x", "y", *enemies.traits)),
        Block("last action", allies.count, tuple(map(str, range(actions)))),
    )
