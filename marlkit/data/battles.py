"""Who is left at the end of a battle that was recorded in SMAC's layout.

The state has a block for each ally and then for each enemy: health, cooldown for an ally, x, y,
a shield if that side has them, and a one-hot type if the map has several.
"""

import numpy as np
from numpy.typing import NDArray

from marlkit.core.spec import TeamSpec
from marlkit.data.fields import Flags

PLAIN_ACTIONS = 6
"""No-op, stop and four moves. Then comes an attack on each enemy."""
PLAIN_ALLY, PLAIN_ENEMY = 4, 3
"""A block's width without shield or type."""
MMM_TYPES = 3
"""Marauder, marine and, last, the medivac."""


def sides_standing(
    spec: TeamSpec, first: NDArray[np.float32], last: NDArray[np.float32], survivors: Flags
) -> tuple[Flags, Flags] | None:
    """Whether the allies `[E]` and the enemies `[E]` can still fight; None for another layout.

    `first` and `last` are states `[E,S]`, and `survivors [E,N]` are the agents present in `last`.
    """
    widths = _block_widths(spec)
    if widths is None:
        return None
    fresh = _sides(spec, first, *widths)
    allies, enemies = _sides(spec, last, *widths)
    if not all((side[..., 0] > 0).all() for side in fresh):
        return None
    if not np.array_equal(allies[..., 0] > 0, survivors):
        return None
    # A shield and two types are as wide as these three types, but a fresh unit has two of them set.
    traits = fresh[0][..., PLAIN_ALLY:]
    has_medivacs = traits.shape[-1] == MMM_TYPES and (traits.sum(-1) == 1).all()
    ours, theirs = (
        ((side[..., 0] > 0) & ~(has_medivacs & (side[..., -1] == 1))).any(-1)
        for side in (allies, enemies)
    )
    return ours, theirs


def _block_widths(spec: TeamSpec) -> tuple[int, int] | None:
    """An ally's and an enemy's, if just one pair gives the observation's and the state's size."""
    allies, enemies = spec.size, spec.actions - PLAIN_ACTIONS
    # An observation has one entry more than the state for each ally, and two for each enemy.
    size = spec.features - allies - 2 * enemies
    if enemies < 1 or spec.state_size not in (size, size + allies * spec.actions):
        return None
    fitting = []
    for extra_shield in (-1, 0, 1):
        wider = PLAIN_ALLY - PLAIN_ENEMY + extra_shield
        enemy, rest = divmod(size - allies * wider, allies + enemies)
        if not rest and enemy >= PLAIN_ENEMY and enemy + wider >= PLAIN_ALLY:
            fitting.append((enemy + wider, enemy))
    return fitting[0] if len(fitting) == 1 else None


def _sides(
    spec: TeamSpec, states: NDArray[np.float32], ally: int, enemy: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The allies' and the enemies' blocks, each `[E,units,width]`."""
    ends = np.cumsum([spec.size * ally, (spec.actions - PLAIN_ACTIONS) * enemy])
    allies, enemies, _ = np.split(states, ends, axis=1)
    return allies.reshape(len(states), -1, ally), enemies.reshape(len(states), -1, enemy)
