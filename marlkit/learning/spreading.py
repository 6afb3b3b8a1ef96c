"""Spare places for things that actions aim at, trained by moving the recorded things into them.

Without this, a model that met three enemies would neither see nor attack a fourth.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.core.batch import Batch
from marlkit.core.blocks import Block
from marlkit.core.policy import Policy
from marlkit.core.spec import TeamSpec
from marlkit.nets.scaling import pad_to


def spare_blocks(model: TeamSpec, tasks: Sequence[TeamSpec]) -> list[Block]:
    """Those of the model's blocks that actions aim at, and that none of `tasks` fills."""
    filled = {(block.name, block.count) for task in tasks for block in task.blocks}
    aimed_at = (block for block in model.blocks if block.first_action is not None)
    return [block for block in aimed_at if (block.name, block.count) not in filled]


def spread(batch: Batch, policy: Policy, spare: Sequence[Block], rng: np.random.Generator) -> Batch:
    """A batch of the policy's task at the sizes of its `spec`, with the things in random places.

    They keep their order, since a team may have learned to agree on the first.
    """
    model, counts = policy.spec, {block.name: block.count for block in policy.task.blocks}
    # For each of the model's columns and actions, the one whose content it gets.
    columns, actions, start = np.arange(model.features), np.arange(model.actions), 0
    for block in model.blocks:
        if block in spare and block.first_action is not None:
            is_empty = rng.permutation(block.count) >= counts.get(block.name, 0)
            things = is_empty.argsort(kind="stable").argsort()
            own = columns[start : start + block.width].reshape(block.count, -1)
            own[:] = own[things]
            actions[block.first_action : block.first_action + block.count] = (
                block.first_action + things
            )
        start += block.width
    # The last entry is for NO_ACTION, which is −1.
    renamed = batch.actions.new_tensor(np.append(actions.argsort(), -1))
    seen = batch.observation
    observation = replace(
        seen,
        features=_taken(policy.aligned_features(seen.features), columns),
        mask=_taken(seen.mask, actions),
        previous_actions=renamed[seen.previous_actions],
    )
    return replace(batch, observation=observation, actions=renamed[batch.actions])


def spread_task(model: TeamSpec, task: TeamSpec) -> TeamSpec:
    """The task of a batch after `spread`, which leaves the states as they are."""
    return replace(model, state_size=task.state_size, state_blocks=task.state_blocks)


def _taken(values: Tensor, columns: NDArray[np.int64]) -> Tensor:
    return pad_to(values, len(columns))[..., torch.from_numpy(columns)]
