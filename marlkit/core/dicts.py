"""One step of one episode in PettingZoo's dicts, to and from arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit.core.env import NO_ACTION, Frame
from marlkit.core.errors import MarlkitError, unknown_name
from marlkit.core.masks import split_team_masks
from marlkit.core.observation import Observation
from marlkit.core.spaces import read_agent, read_state
from marlkit.core.spec import TeamSpec

ByAgent = Mapping[Any, Any]
Reward = float | ByAgent | None


@dataclass(frozen=True)
class ActMemory[InnerT]:
    """What `act` carries from one step to the next. It is never changed in place."""

    step: int
    actions: Mapping[str, int]
    inner: InnerT = field(repr=False)


def check_by_agent(observations: Any) -> None:
    if not isinstance(observations, Mapping) or not observations:
        raise MarlkitError(
            "`observations` must be a dict from agent to observation, with at least one agent."
        )


def inner_memory[InnerT](memory: ActMemory[InnerT], kind: type) -> InnerT:
    if not isinstance(memory, ActMemory) or not isinstance(memory.inner, kind):
        raise MarlkitError(
            "This memory is another policy's. Pass None to start an episode, "
            "and then what the previous step returned."
        )
    return memory.inner


def slots_of(spec: TeamSpec, observations: ByAgent) -> dict[Any, int]:
    """Where each of the agents in `observations` stands in the team."""
    indices = {name: index for index, name in enumerate(spec.names)}
    for name in map(str, observations):
        if name not in indices:
            raise unknown_name("agent", name, spec.names)
    return {agent: indices[str(agent)] for agent in observations}


def read_step(
    spec: TeamSpec,
    observations: ByAgent,
    memory: ActMemory[Any] | None,
    infos: ByAgent | None,
    state: Any,
    reward: Reward,
    *,
    reads_state: bool,
) -> Observation:
    """The arguments of `act`, as an observation with B = T = 1."""
    check_by_agent(observations)
    step, previous = (0, {}) if memory is None else (memory.step, memory.actions)
    frame = Frame.blank(spec, 1)
    slots = slots_of(spec, observations)
    infos = split_team_masks(infos or {}, slots)
    for agent, slot in slots.items():
        rows = frame.features[0, slot], frame.masks[0, slot]
        read_agent(spec.agents[slot], observations[agent], infos.get(agent), *rows, step)
    if reads_state and state is None:
        raise MarlkitError("This policy reads the global state: pass state=env.state().")
    return Observation.from_arrays(
        frame.features[None],
        frame.masks[None],
        np.array([[step]]),
        np.array([[[previous.get(name, NO_ACTION) for name in spec.names]]]),
        np.array([[spec.team_reward(reward) if isinstance(reward, Mapping) else reward or 0.0]]),
        read_state(state, spec.state_size, step)[None, None] if reads_state else None,
    )


def write_step[InnerT](
    spec: TeamSpec,
    observations: ByAgent,
    memory: ActMemory[Any] | None,
    actions: NDArray[np.int64],
    inner: InnerT,
) -> tuple[dict[Any, Any], ActMemory[InnerT]]:
    """What `act` returns, once it has chosen `actions [N]`."""
    slots = slots_of(spec, observations)
    chosen = actions.tolist()
    return (
        {agent: spec.agents[slot].sent_action(chosen[slot]) for agent, slot in slots.items()},
        ActMemory(
            step=1 if memory is None else memory.step + 1,
            actions=dict(zip(spec.names, chosen, strict=True)),
            inner=inner,
        ),
    )
