"""`method="paper"`: the three algorithms of Mu et al. (2023), for comparison."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress, product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from marlkit.core.actions import count_greedy_actions, greedy_actions, read_totals
from marlkit.core.devices import CPU
from marlkit.core.env import FIRST_COPY, NO_ACTION, TeamEnv
from marlkit.core.identity import IdentifiedResult
from marlkit.core.observation import Observation, repeat_rows
from marlkit.core.policy import Memory, Policy, acting
from marlkit.core.results import Result
from marlkit.envs.snapshots import verify_snapshots
from marlkit.learning.progress import ReportProgress
from marlkit.smoothing.bank import Bank, Stream
from marlkit.smoothing.episode import play_complete_episode
from marlkit.smoothing.importance import (
    episode_importance,
    importance,
    look_ahead,
    own_value,
)
from marlkit.smoothing.least_return import Search
from marlkit.smoothing.paper_rules import branches, goodman_radius, selected_agents
from marlkit.smoothing.settings import Smoothing
from marlkit.smoothing.views import View, Viewer
from marlkit.smoothing.widening import Clock
from marlkit.smoothing.witness import Witness, witness_of

NO_GUARANTEE = "This is no guarantee"


@dataclass(frozen=True, kw_only=True)
class PaperStep(Result):
    step: int
    actions: dict[Any, Any]
    joint_radius: float
    """Algorithm 1."""
    radii: dict[Any, float]
    """Corollary 1."""
    importance: dict[Any, float] = field(repr=False)
    selected: tuple[Any, ...]
    radius: float
    """Algorithm 2: the least of the selected agents' radii, or 0."""


@dataclass(frozen=True, kw_only=True)
class PaperResult(IdentifiedResult):
    method: str = "paper"
    guarantee: bool = False
    sigma: float
    samples: int
    alpha: float
    seed: int | None = field(repr=False)
    env_seed: int = field(repr=False)
    radius: float
    statement: str = field(repr=False)

    def summary(self) -> str:
        return self.statement


@dataclass(frozen=True, kw_only=True)
class PaperEpisode(PaperResult):
    episode_return: float
    steps: tuple[PaperStep, ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class PaperReturn(PaperResult):
    least_return: float
    """Of the paths followed; infinite if time ran out before one was complete."""
    finished: bool
    witness: Witness | None = field(repr=False)
    nodes: int = field(repr=False)
    seconds: float = field(repr=False, compare=False)


class PaperVote(Policy):
    """One bank both chooses and certifies, and the last sample's memory is carried on."""

    def __init__(self, policy: Policy, team: TeamEnv, settings: Smoothing, *, joint: bool) -> None:
        super().__init__(team.spec)
        self.base, self.reads_state, self._joint = policy, policy.reads_state, joint
        self._bank = Bank(policy, team.spec, replace(settings, scope="history"), Stream.SAMPLES)
        self.joint_counts: list[list[int]] = []
        """With `joint`, for each call, how often each joint action that occurred did so."""

    @property
    def input_device(self) -> torch.device:
        return CPU

    def initial_memory(self, episodes: int, agents: int) -> Memory:
        return self.base.first_memory(episodes, agents)

    def first_memory(self, episodes: int, agents: int) -> Memory:
        return self.initial_memory(episodes, agents)

    def forward(self, observation: Observation, memory: Memory) -> tuple[Tensor, Memory]:
        """Counts `[1,1,N,A]`."""
        mask, chosen = observation.mask.to(self._bank.device), []
        counts = torch.zeros_like(mask, dtype=torch.float64)
        for chunk in self._bank.chunks:
            repeated = tuple(repeat_rows(tensor, len(chunk)) for tensor in memory)
            scores, after = self._bank.score(observation, chunk, repeated)
            counts += count_greedy_actions(scores, mask)
            if self._joint:
                chosen.append(greedy_actions(scores, mask.expand(scores.shape)).int())
        if self._joint:
            actions = torch.cat(chosen).numpy(force=True).view(f"V{4 * self.spec.size}")
            self.joint_counts.append(list(Counter(actions.ravel().tolist()).values()))
        last = tuple(tensor[-1:].clone() for tensor in after)
        return torch.from_numpy(read_totals(counts)).float(), last


def paper_episode(policy: Policy, team: TeamEnv, settings: Smoothing, seed: int) -> PaperEpisode:
    task, level = team.spec, (settings.sigma, settings.alpha)
    vote = PaperVote(policy, team, settings, joint=True)
    played = play_complete_episode(vote, team, seed)
    episode, steps = played.episode, []
    with acting(policy):
        weights = episode_importance(policy, team, seed, episode, played.history, played.votes)
    for t, (counts, masks) in enumerate(zip(played.votes, episode.masks, strict=False)):
        acting_slots = np.flatnonzero(masks.any(-1))
        agents = {task.names[slot]: slot for slot in acting_slots}
        radii = {name: goodman_radius(counts[s, masks[s]], *level) for name, s in agents.items()}
        chosen = selected_agents(counts[acting_slots], weights[t, acting_slots], settings.alpha)
        selected = tuple(compress(agents, chosen))
        unseen = [0] * (masks.sum(-1).max() - len(vote.joint_counts[t]))
        steps.append(
            PaperStep(
                step=t + 1,
                actions={
                    name: task.agents[slot].env_action(int(episode.actions[t, slot]))
                    for name, slot in agents.items()
                },
                joint_radius=goodman_radius(np.array(vote.joint_counts[t] + unseen), *level),
                radii=radii,
                importance={name: float(weights[t, slot]) for name, slot in agents.items()},
                selected=selected,
                radius=min((radii[name] for name in selected), default=0.0),
            )
        )
    radius, earned = min(step.radius for step in steps), float(episode.rewards.sum())
    return PaperEpisode(
        **_fields(settings, seed),
        radius=radius,
        episode_return=earned,
        steps=tuple(steps),
        statement=f"{NO_GUARANTEE}: the paper's Algorithm 2, which leaves out agents and can "
        f"select tied ones, claims a radius of {radius:.4g} for a return of {earned:.6g}.",
    )


@dataclass(frozen=True)
class _Node:
    snapshot: NDArray[Any]
    views: tuple[View, ...]
    states: NDArray[np.float32]
    """[1,S]"""
    memory: Memory
    earned: float
    path: tuple[tuple[int, ...], ...]


def paper_return(
    policy: Policy, team: TeamEnv, settings: Smoothing, search: Search, report: ReportProgress
) -> PaperReturn:
    """Algorithm 3, depth first. Without a `least_reward`, it prunes as if that were 0."""
    horizon, vote = search.steps_in(team), PaperVote(policy, team, settings, joint=False)
    floor = min(0.0, search.least_reward or 0.0)
    verify_snapshots(team, search.seed, horizon)
    viewer, clock = Viewer(policy, team.spec), Clock(search.seconds)
    radius, least, worst, nodes = math.inf, math.inf, None, 0

    def children(node: _Node) -> Iterator[_Node]:
        nonlocal radius, least, worst, nodes
        scores, memory = vote(viewer.latest(node.views[-1:]), node.memory)
        counts, nodes = scores.numpy()[0].astype(np.int64), nodes + 1
        value = own_value(policy, viewer.history(node.views[-1]), node.states) or look_ahead(
            policy, team, node.snapshot, node.states
        )
        leading = np.where(counts.any(-1), counts.argmax(-1), NO_ACTION)
        (weights,) = importance(value, leading, counts)
        claims = branches(counts[0], weights, settings.sigma, settings.alpha)
        radius = min([radius, *(claimed for actions, claimed in claims if actions)])
        for joint in product(*(actions or [NO_ACTION] for actions, _ in claims)):
            team.restore(node.snapshot)
            frame, path = team.step(np.array([joint]), FIRST_COPY), (*node.path, joint)
            earned = node.earned + float(frame.rewards.sum())
            is_over = frame.terminated[0] or frame.truncated[0] or len(path) == horizon
            if earned + (0 if is_over else (horizon - len(path)) * floor) >= least:
                continue
            if is_over:
                least, worst = earned, path
                continue
            views = viewer.after(node.views[-1:], len(path), np.array([joint]), frame)
            yield _Node(team.snapshot(FIRST_COPY), tuple(views), frame.states, memory, earned, path)

    with acting(policy):
        frame, memory = team.reset(np.array([search.seed])), vote.initial_memory(1, team.spec.size)
        root = _Node(
            team.snapshot(FIRST_COPY), (viewer.first(frame),), frame.states, memory, 0.0, ()
        )
        stack = [children(root)]
        while stack and not clock.is_up:
            report(clock.elapsed / clock.seconds, f"{nodes:,} nodes")
            if (child := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(children(child))
    cut = ", had it not run out of time" if stack else ""
    claim = f"a return of {least:.6g} within a radius of {radius:.4g}" if worst else "nothing"
    overlooked = "third actions" + " and negative rewards" * (search.least_reward is None)
    return PaperReturn(
        **_fields(settings, search.seed),
        radius=radius,
        least_return=least,
        finished=not stack,
        witness=witness_of(team.spec, least, search.seed, worst) if worst else None,
        nodes=nodes,
        seconds=clock.elapsed,
        statement=f"{NO_GUARANTEE}: the paper's Algorithm 3, which overlooks {overlooked}, "
        f"{'would claim' if stack else 'claims'} {claim}{cut}.",
    )


def _fields(settings: Smoothing, env_seed: int) -> dict[str, Any]:
    names = ("sigma", "samples", "alpha", "seed")
    return {name: getattr(settings, name) for name in names} | {"env_seed": env_seed}
