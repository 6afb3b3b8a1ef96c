"""PyMARL's and EPyMARL's agent.th: fc1, ReLU, a GRU cell or another layer named rnn, and fc2."""

from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

from marlkit.core.errors import MarlkitError, unknown_name
from marlkit.core.options import checked
from marlkit.data.state_dicts import read_checkpoint
from marlkit.nets.config import Width
from marlkit.nets.pymarl import INPUTS, UnfittedPolicy, Weights

AGENT_FILE = "agent.th"
ACTOR_CRITIC_FILES = ("critic.th", "agent_opt.th")
"""Saved beside the agent by the learners whose agents give logits, and by no others."""
OWN_NETWORK_FIX = (
    "For another architecture, load the weights into your own torch module, and pass that as the "
    "policy (FILE.py:NAME on the command line)"
)


def read_agent_file(
    file: Path, inputs: str | Sequence[str] | None, logits: bool | None
) -> UnfittedPolicy:
    chosen = None if inputs is None else _checked_inputs(inputs)
    logits = checked("logits", logits, bool | None)
    try:
        checkpoint = read_checkpoint(file)
        weights = checkpoint.weights
        own = _own_networks(weights)
        _check_layers(weights, own)
    except ValueError as error:
        cause = str(error).rstrip(".")
        if file.name != AGENT_FILE and file.with_name(AGENT_FILE).is_file():
            cause += f". The agent of this checkpoint is {file.with_name(AGENT_FILE)}"
        raise MarlkitError(
            f"{file} is not a marlkit policy, nor a usable {AGENT_FILE}: {cause}."
        ) from None
    networks = [
        {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
        for prefix in own or [""]
    ]
    if logits is None:
        logits = checkpoint.has_critic or any(
            file.with_name(name).exists() for name in ACTOR_CRITIC_FILES
        )
    return UnfittedPolicy(str(file), networks, shared=not own, inputs=chosen, logits=logits)


def check_not_run_directory(directory: Path) -> None:
    """Raise, naming the checkpoint with the highest step, for results/models/RUN or above it."""
    files = [
        file
        for depth in range(1, 5)
        for file in directory.glob("*/" * depth + AGENT_FILE)
        if file.parent.name.isdecimal()
    ]
    if files:
        latest = max(sorted(files), key=lambda file: int(file.parent.name))
        raise MarlkitError(
            f"{directory} is not a checkpoint, but contains {len(files)} as STEP/{AGENT_FILE}. "
            f"Name one, such as the one with the highest step: {latest.parent}"
        )


def _checked_inputs(inputs: str | Sequence[str]) -> tuple[str, ...]:
    names = inputs.split(",") if isinstance(inputs, str) else checked("inputs", inputs, list[str])
    for name in names:
        if name not in INPUTS:
            raise unknown_name("input", name, INPUTS)
    if list(names) != [name for name in INPUTS if name in names]:
        raise MarlkitError(
            f"inputs={','.join(names)} is not supported: an {AGENT_FILE} reads each of its inputs "
            f"once, in the order {','.join(INPUTS)}."
        )
    # Every agent reads its observation.
    return tuple(name for name in INPUTS if name in ("obs", *names))


def _own_networks(weights: Weights) -> list[str]:
    """The prefix of each agent's network, if they do not share one."""
    prefixes = (f"agents.{slot}." for slot in count())
    return list(takewhile(lambda prefix: f"{prefix}fc1.weight" in weights, prefixes))


def _check_layers(weights: Weights, prefixes: list[str]) -> None:
    first = prefixes[0] if prefixes else ""
    fc1, fc2 = weights.get(f"{first}fc1.weight"), weights.get(f"{first}fc2.weight")
    if fc1 is None or fc2 is None or (fc1.ndim, fc2.ndim) != (2, 2):
        names = ", ".join(list(weights)[:3])
        raise ValueError(
            f"it lacks an agent's layers fc1 and fc2, and has {names}. {OWN_NETWORK_FIX}"
        )
    (width, inputs), actions = fc1.shape, len(fc2)
    checked("hidden_dim", width, Width)
    layers = {"fc1.{}": (width, inputs), "fc2.{}": (actions, width)}
    if f"{first}rnn.weight" in weights:
        layers["rnn.{}"] = (width, width)
    else:
        layers["rnn.{}_ih"] = layers["rnn.{}_hh"] = (3 * width, width)
    expected = {
        prefix + layer.format(kind): shape[:axes]
        for prefix in prefixes or [""]
        for layer, shape in layers.items()
        for kind, axes in (("weight", 2), ("bias", 1))
    }
    for name in weights | expected:
        if name not in expected:
            raise ValueError(f"{name} is no part of the standard agent. {OWN_NETWORK_FIX}")
        if name not in weights:
            raise ValueError(f"it lacks an agent's {name}. {OWN_NETWORK_FIX}")
        if (shape := tuple(weights[name].shape)) != expected[name]:
            raise ValueError(f"{name} has shape {shape}, and should have {expected[name]}")
