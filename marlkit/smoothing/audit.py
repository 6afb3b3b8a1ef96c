"""Checks of what a certificate assumes about a policy, made on the steps being certified.

Each check plays a batch beside a twin that differs only in what must not matter. Finding
nothing is evidence and not proof, since a policy may misbehave on other inputs.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.core.actions import Masks, check_scores_shape, greedy_actions
from marlkit.core.errors import MarlkitError
from marlkit.core.noise import add_noise
from marlkit.core.observation import Observation
from marlkit.core.policy import Memory, Policy
from marlkit.core.spec import AgentSpec, Part, TeamSpec
from marlkit.nets.plain import Scorer
from marlkit.smoothing.bank import Bank

TRIALS = 4
"""Rows for each group of agents."""
GROUP_BASE = 16
"""Up to this many agents, each is probed alone."""
LOUDNESS = (1, 10, 100, 1000)
"""In each trial, what must not matter gets this many times the certificate's noise."""
TOLERANCE = 1e-4
"""Relative to the differences between an agent's scores, which alone decide its action."""
ROUNDING_ULPS = 32
"""Of the scores' magnitude, allowed where two computations sum in a different order."""
MAX_CHANGED_FRACTION = 0.05
"""Of the greedy actions, that this rounding may change."""

Twins = tuple[Memory, Memory]


class AuditError(MarlkitError):
    """A policy breaks an assumption. Its argument says how."""

    def __str__(self) -> str:
        return f"This policy cannot be certified: {self.args[0]}."


def audit(bank: Bank, history: Observation) -> None:
    """Make every check on `history [1,T]`, from the start of its episode."""
    check_window(bank, history)
    check_independence(bank, history, None)
    check_reactive(bank, history)


def check_act_encoding(policy: Policy | Scorer, task: TeamSpec) -> None:
    """Raise if `act` would accept the observations of `task`, and not play what is certified.

    `act` encodes observations and actions by the policy's own task, and a certificate by `task`.
    """
    if isinstance(policy, Policy):
        # An imported agent without a team cannot `act` until it is loaded with `env`.
        if not policy.spec.agents:
            return
        act_agents = {agent.name: (index, agent) for index, agent in enumerate(policy.task.agents)}
        differences = ["blocks"] * policy.misreads(task)
        if policy.reads_reward and policy.task.shared_reward != task.shared_reward:
            differences.append("rewards")
    else:
        # As `plain_policy_for` describes them. It accepts one array, and no scalar.
        act_agents = {
            agent.name: (
                index,
                AgentSpec(agent.name, (Part(part.shape, part.path),), agent.actions),
            )
            for index, agent in enumerate(task.agents)
            for part in agent.parts[:1]
            if part.shape
        }
        differences = []
    for index, agent in enumerate(task.agents):
        act_index, act_agent = act_agents.get(agent.name, (index, agent))
        if _describe_arrays(act_agent) != _describe_arrays(agent):
            continue
        if [part.categories for part in act_agent.parts] != [p.categories for p in agent.parts]:
            differences.append("categorical observations")
        elif replace(act_agent, parts=agent.parts) != agent:
            differences.append("actions")
        elif act_index != index:
            differences.append("agent order")
    if differences:
        raise MarlkitError(
            f"`act` would encode this environment's {differences[0]} differently, and so not play "
            "what is certified. Use SmoothedPolicy(policy, ..., env=env), in deployment too."
        )


def _describe_arrays(agent: AgentSpec) -> list[object]:
    """What an observation must match to be accepted. Axes of size 1 do not count."""
    return [(part.path, [size for size in part.shape if size != 1]) for part in agent.parts]


def check_independence(bank: Bank, observation: Observation, twins: Twins | None) -> Twins:
    """Refuse a policy whose scores for an agent depend on anything but that agent's own row.

    It goes on from the memories `twins` through `observation [1,T]`, and returns the next ones.
    """
    agents = bank.task.size
    # In each row, only one group has the same input in both batches. In the last rows no agent
    # has, so that other rows differ even in a team of one.
    groups = np.vstack([build_agent_groups(agents), np.zeros(agents, np.bool_)])
    same = groups.repeat(TRIALS, 0)[:, None]
    rows = len(same)
    twins = twins or (bank.policy.first_memory(rows, agents),) * 2
    steps = bank.steps_at_once if twins[0] else max(1, bank.capacity // rows)
    for piece in observation.pieces(steps):
        twins = _check_piece(bank, piece, same, *twins)
    return twins


def build_agent_groups(agent_count: int) -> Masks:
    """`[G,N]`: groups such that each agent is in one without any given teammate.

    A group shares one digit of the agent index, so G grows with the logarithm of N.
    """
    indices, unit = np.arange(agent_count), 1
    groups: list[Masks] = []
    while not groups or unit < agent_count:
        digits = indices // unit % GROUP_BASE
        groups.append(digits == np.unique(digits)[:, None])
        unit *= GROUP_BASE
    return np.concatenate(groups)


def _check_piece(
    bank: Bank, observation: Observation, same: Masks, memory: Memory, twin_memory: Memory
) -> Twins:
    batch, twin = _noisy_twins(bank, observation, len(same), ~same)
    legal, at_once = batch.mask.numpy(), bank.steps_at_once
    scores, memory_after = play_in_pieces(bank, batch, memory, at_once)
    check_memory_shapes(memory, memory_after)
    twin_scores, twin_memory = play_in_pieces(bank, twin, twin_memory, at_once)
    # `act` goes step by step, and the bank takes a policy with memory through several at once.
    matches_stepwise = True
    if memory and observation.step.shape[1] > 1:
        matches_stepwise = agree(scores, play_in_pieces(bank, batch, memory, 1)[0], legal)
    if matches_stepwise and agree(scores, twin_scores, same[..., None] & legal, same_order=True):
        return memory_after, twin_memory
    if not agree(scores, play_in_pieces(bank, batch, memory, at_once)[0], legal, same_order=True):
        fault = "gives different scores for the same input, as with dropout or hidden state"
    elif not matches_stepwise:
        fault = "scores a sequence differently from its steps one by one"
    else:
        fault = "reads its teammates' observations, or other rows of the batch"
    raise AuditError(f"it {fault}")


def check_memory_shapes(before: Memory, after: Memory) -> None:
    if [tensor.shape for tensor in after] != [tensor.shape for tensor in before]:
        raise AuditError("its memory must keep the shapes that `initial_memory` gives")


def check_reactive(bank: Bank, history: Observation) -> None:
    """Refuse a policy that is `reactive` by its word, and not in `history [1,T]`."""
    if not bank.policy.reactive:
        return
    together = add_noise(history, bank.task, bank.settings.sigma, np.random.default_rng(0))
    own = torch.from_numpy(build_agent_groups(bank.task.size))[:, None]
    together = together.repeat(len(own))
    alone = Observation(
        features=together.features * own[..., None],
        mask=together.mask & own[..., None],
        present=together.present & own,
        step=torch.zeros_like(together.step),
        previous_actions=together.previous_actions * own,
        previous_reward=torch.zeros_like(together.previous_reward),
    )
    policy = bank.policy
    if (
        policy.reads_state
        or policy.initial_memory(1, 1)
        or not agree(
            policy.scores(together.to(bank.device)),
            policy.scores(alone.to(bank.device)),
            alone.mask.numpy(),
        )
    ):
        raise AuditError(
            "it says that it is `reactive`, and reads more than each agent's own features, mask "
            "and previous action"
        )


def check_window(bank: Bank, observation: Observation) -> None:
    """Refuse a policy that remembers `observation`'s first step for longer than it declares."""
    policy, window = bank.policy, bank.policy.window
    memory = policy.first_memory(TRIALS, bank.task.size)
    if window is None or not memory:
        return
    steps = 2 * window + 1
    still = Observation.join_steps([observation.steps(0, 1)] * steps)
    still = replace(still, step=torch.arange(steps)[None])
    batch, twin = _noisy_twins(bank, still, TRIALS, (np.arange(steps) == 0)[:, None])
    scores, _ = play_in_pieces(bank, batch, memory, bank.steps_at_once)
    twin_scores, _ = play_in_pieces(bank, twin, memory, bank.steps_at_once)
    later = np.s_[:, window:]
    if not agree(scores[later], twin_scores[later], batch.mask.numpy()[later], same_order=True):
        raise AuditError(f"it remembers more than the {window} steps that its `window` declares")


def _noisy_twins(
    bank: Bank, observation: Observation, rows: int, differ: Masks
) -> tuple[Observation, Observation]:
    """Noisy rows of `observation [1,T]`, and the same with more noise where `differ [B,T,N]`."""
    rng = np.random.default_rng(int(observation.step[0, 0]))
    batch = add_noise(observation.repeat(rows), bank.task, bank.settings.sigma, rng)
    loudness = np.resize(LOUDNESS, rows)[:, None, None] * differ
    return batch, add_noise(batch, bank.task, bank.settings.sigma * loudness, rng)


def play_in_pieces(
    bank: Bank, batch: Observation, memory: Memory, at_once: int
) -> tuple[Tensor, Memory]:
    batch = batch.to(bank.device)
    if not memory:
        # Each step as a row of its own, which is how the banks show it.
        rows = batch.map(lambda field: field.flatten(0, 1)[:, None])
        scores, memory = bank.policy(rows, memory)
        check_scores_shape(scores.shape, rows.mask.shape)
        return scores.reshape(batch.mask.shape), memory
    pieces = []
    for piece in batch.pieces(at_once):
        scores, memory = bank.policy(piece, memory)
        check_scores_shape(scores.shape, piece.mask.shape)
        pieces.append(scores)
    return torch.cat(pieces, 1), memory


def agree(first: Tensor, second: Tensor, where: Masks, *, same_order: bool = False) -> bool:
    """Whether two sets of scores differ by rounding alone, whatever constant is added to both.

    Args:
        first: Scores, shape `[B,T,N,A]`.
        second: Scores of the same shape.
        where: The entries to compare, of the same shape.
        same_order: Whether both come from the same operations on the same shapes. A constant in
            the scores then explains no difference at all.
    """
    expected, actual = first.numpy(force=True), second.numpy(force=True)
    if np.array_equal(expected[where], actual[where]):
        return True
    margins, actual_margins = _compute_margins(expected, where), _compute_margins(actual, where)
    if same_order:
        # The gap to the second-best action, which huge scores on other actions do not affect.
        gaps = np.sort(np.where(where, margins, np.inf))[..., :2].max(-1, keepdims=True)
        tolerance = TOLERANCE * np.nan_to_num(gaps, posinf=0).max(0)
    else:
        changed = greedy_actions(expected, where) != greedy_actions(actual, where)
        if changed.sum() > 1 + MAX_CHANGED_FRACTION * (where.sum(-1) > 1).sum():
            return False
        rounding = ROUNDING_ULPS * torch.finfo(torch.result_type(first, 1.0)).eps
        tolerance = TOLERANCE * _compute_lower_median(margins)
        tolerance += rounding * _compute_lower_median(np.abs(expected[where]))
    return bool(np.isclose(margins, actual_margins, TOLERANCE, tolerance, equal_nan=True).all())


def _compute_margins(scores: NDArray[np.floating], where: Masks) -> NDArray[np.float64]:
    """How far each score is below the agent's best; 0 outside `where`."""
    best = np.where(where, scores, -np.inf).max(-1, keepdims=True)
    differs = where & (scores != best)
    margins = np.zeros(scores.shape)
    np.subtract(best, scores, out=margins, where=differs, dtype=np.float64)
    return margins


def _compute_lower_median(sizes: NDArray[np.floating]) -> float:
    """Of the positive finite entries, so that huge scores on half the actions do not set it."""
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.5, method="lower")) if len(sizes) else 0.0
