"""Gymnasium spaces as specs, and their values as flat features."""

from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from marlkit.core.errors import MarlkitError
from marlkit.core.masks import (
    MASK_KEY,
    MASK_KEYS,
    convert_action_list,
    find_info_key,
    find_observation_key,
    is_mapping,
)
from marlkit.core.spec import AgentSpec, Part

OBSERVATION_KEY = "observation"


def describe_agent(name: str, observed: spaces.Space[Any], chosen: spaces.Space[Any]) -> AgentSpec:
    if not isinstance(chosen, spaces.Discrete | spaces.MultiDiscrete):
        raise MarlkitError(
            f"Only discrete actions are supported: agent {name!r} needs a Discrete or "
            "MultiDiscrete action space, and has "
            f"{'continuous actions' if isinstance(chosen, spaces.Box) else chosen}."
        )
    content = without_mask(observed.spaces if isinstance(observed, spaces.Dict) else observed)
    parts = tuple(_parts(content, ()))
    if isinstance(chosen, spaces.Discrete):
        return AgentSpec(name, parts, int(chosen.n), int(chosen.start))
    (components,) = _parts(chosen, ())
    return AgentSpec(name, parts, prod(chosen.nvec.ravel().tolist()), components=components)


def without_mask(observation: Any) -> Any:
    """What an observation, or its space, holds besides the action mask."""
    if not is_mapping(observation):
        return observation
    mask_key = find_observation_key(observation)
    content = {key: value for key, value in observation.items() if key != mask_key}
    return content[OBSERVATION_KEY] if content.keys() == {OBSERVATION_KEY} else content


def find_mask(observation: Any, info: Any) -> Any:
    """The action mask in an agent's observation or else in its info; None if neither has one.

    An info's entry that may be a list of actions is not returned: `read_agent` decodes those.
    """
    observation_key = find_observation_key(observation) if is_mapping(observation) else None
    if observation_key == MASK_KEY:
        return observation[MASK_KEY]
    info_key = find_info_key(info)
    if observation_key and info_key != MASK_KEY:
        return observation[observation_key]
    return info[info_key] if info_key in MASK_KEYS else None


def _parts(space: Any, path: tuple[str | int, ...]) -> Iterator[Part]:
    if isinstance(space, Mapping):
        for key, member in space.items():
            yield from _parts(member, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, member in enumerate(space):
            yield from _parts(member, (*path, index))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield Part(space.shape, path)
    elif isinstance(space, spaces.Discrete):
        yield Part((), path, ((int(space.start), int(space.n)),))
    elif isinstance(space, spaces.MultiDiscrete):
        ranges = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
        yield Part(space.shape, path, tuple(ranges))
    else:
        raise MarlkitError(f"Observations of type {type(space).__name__} are not supported.")


def read_agent(
    agent: AgentSpec,
    observation: Any,
    info: Any,
    features: NDArray[np.float32],
    mask: NDArray[np.bool_],
    step: int,
) -> None:
    """Copy one agent's observation into its zeroed rows `features [O]` and `mask [A]`."""
    if type(observation) is np.ndarray and not info:
        content, legal = observation, None
    else:
        content, legal = without_mask(observation), find_mask(observation, info)
    try:
        field, start = "observation", 0
        for part in agent.parts:
            values = _features(part, content)
            features[start : start + len(values)] = values
            start += len(values)
        field = "action mask"
        if legal is None and info and (key := find_info_key(info)) and info[key] is not None:
            field, legal = f"info[{key!r}]", info[key]
            if agent.components is None:
                legal = convert_action_list(legal, agent.first_action, agent.actions)
        mask[: agent.actions] = True if legal is None else _legal_actions(agent, legal)
    except (LookupError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, LookupError) else error
        raise MarlkitError(
            f"The {field} of agent {agent.name!r} at step {step} is not valid: {cause}."
        ) from None


def _legal_actions(agent: AgentSpec, mask: Any) -> NDArray[Any]:
    """`[A]`. A MultiDiscrete's mask has an array for each entry, in a tuple or concatenated."""
    if agent.components is None:
        return _read_mask(mask, agent.actions)
    counts = [count for _, count in agent.components.categories]
    if len(mask) == sum(counts) and np.ndim(mask[0]) == 0:
        mask = np.split(np.asarray(mask), np.cumsum(counts)[:-1])
    else:
        for _ in agent.components.shape[1:]:
            mask = list(chain.from_iterable(mask))
    if len(mask) != len(counts):
        raise ValueError(f"it should be a tuple of {len(counts)} arrays, one for each entry")
    entries = [_read_mask(each, n) != 0 for each, n in zip(mask, counts, strict=True)]
    if any(entry.any() for entry in entries):
        # As in Gymnasium, an entry with no legal value takes its first.
        for entry in entries:
            entry[0] |= not entry.any()
    return np.ravel(reduce(np.logical_and.outer, entries))


def _read_mask(mask: Any, size: int) -> NDArray[Any]:
    if type(mask) is np.ndarray and mask.itemsize == 1 and mask.shape == (size,):
        return mask
    values = finite_vector(mask, (size,))
    # An additive mask, with 0 for a legal action, would be read as its opposite.
    if min(values.tolist()) < 0:
        raise ValueError("it must hold 1 for a legal action and 0 for an illegal one")
    return values


def _features(part: Part, content: Any) -> NDArray[np.float32]:
    for key in part.path:
        content = content[key]
    values = finite_vector(content, part.shape)
    if not part.categories:
        return values
    one_hot = [
        np.arange(first, first + count) == value
        for value, (first, count) in zip(values, part.categories, strict=True)
    ]
    if not all(entry.any() for entry in one_hot):
        raise ValueError(f"{content} is outside its space")
    return np.concatenate(one_hot, dtype=np.float32)


def finite_vector(value: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """`value` flattened. It must have `shape`, give or take axes of size 1."""
    array = np.asarray(value, dtype=np.float32)
    if array.shape != shape and array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise ValueError(f"its shape is {array.shape}, and should be {shape}")
    # Several times as fast as all(), on a short array.
    if 0 in np.isfinite(array).tobytes():
        raise ValueError("it holds NaN or infinity")
    return array.ravel()


def read_state(state: Any, size: int, step: int) -> NDArray[np.float32]:
    try:
        return finite_vector(np.asarray(state).ravel(), (size,))
    except (TypeError, ValueError) as error:
        raise MarlkitError(
            f"The state at step {step} is not valid: {error}. state() must return {size} finite "
            "numbers at every step, even after an agent has left."
        ) from None
