"""The keys under which environments publish their legal actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.errors import MarlkitError

MASK_KEY = "action_mask"
MASK_KEYS = (MASK_KEY, "action_masks", "avail_actions")
ACTION_LIST_KEYS = ("available_actions", "legal_actions", "legal_moves", "valid_actions")
"""In an info, these hold either a mask or a list of actions, depending on the library."""
LEGAL_ACTION_KEYS = (*MASK_KEYS, *ACTION_LIST_KEYS)
TIANSHOU_MASK_KEY = "mask"
_LEGAL_ACTION_KEY_SET = frozenset(LEGAL_ACTION_KEYS)


def is_mapping(value: Any) -> bool:
    """Faster than `isinstance` alone, for the two types that nearly every step brings."""
    kind = type(value)
    return kind is dict or (kind is not np.ndarray and isinstance(value, Mapping))


def find_info_key(info: Any) -> str | None:
    """The key of the legal actions in an info, if it has one."""
    if not is_mapping(info) or _LEGAL_ACTION_KEY_SET.isdisjoint(info):
        return None
    return MASK_KEY if MASK_KEY in info else next(key for key in LEGAL_ACTION_KEYS if key in info)


def find_observation_key(observation: Mapping[Any, Any]) -> str | None:
    """The key of the action mask in an observation or its space, if it has one."""
    if MASK_KEY in observation:
        return MASK_KEY
    # Elsewhere, "mask" is as likely to mark padding or visibility.
    if TIANSHOU_MASK_KEY in observation and {*observation} - {"agent_id"} == {"obs", "mask"}:
        return TIANSHOU_MASK_KEY
    return find_info_key(observation)


def split_team_masks(infos: Mapping[Any, Any], indices: Mapping[Any, int]) -> Mapping[Any, Any]:
    """Move legal actions that `infos` holds for the whole team into each agent's own info.

    Args:
        infos: By agent. It may also hold a key such as "avail_actions".
        indices: Each agent's index in the team.
    """
    key = find_info_key(infos)
    if key is None:
        return infos
    masks = index_by_agent(infos[key], indices, f"masks in info[{key!r}]")
    return {agent: {key: masks.get(agent), **(infos.get(agent) or {})} for agent in indices}


def index_by_agent(values: Any, indices: Mapping[Any, int], description: str) -> Mapping[Any, Any]:
    """`values`, which is a dict by agent or a sequence in the team's order, as a dict."""
    if is_mapping(values):
        by_agent: Mapping[Any, Any] = values
        return by_agent
    try:
        return {agent: values[index] for agent, index in indices.items()}
    except (IndexError, TypeError):
        raise MarlkitError(
            f"The environment must give {len(indices)} {description}, one for each agent."
        ) from None


def convert_action_list(value: Any, first_action: int, action_count: int) -> NDArray[Any]:
    """The mask `[action_count]` for `value`, which is a mask already or a list of legal actions.

    Raises:
        ValueError: If it is neither, or could be both.
    """
    array = np.array(list(value))
    is_mask = array.shape == (action_count,) and np.isin(array, (0, 1)).all()
    is_list = array.ndim == 1 and (array.dtype.kind in "iu" or not array.size)
    mask = np.isin(np.arange(action_count) + first_action, array)
    is_list = is_list and mask.sum() == len(array)
    # Masks, unlike lists of actions, are commonly arrays of bytes.
    if is_mask and (not is_list or array.itemsize == 1):
        return array
    if is_list and not is_mask:
        return mask
    cause = "could be a mask or" if is_mask else "is neither a mask nor"
    raise ValueError(
        f"{array.tolist()} {cause} a list of actions. Publish a mask as {MASK_KEY!r} instead"
    )
