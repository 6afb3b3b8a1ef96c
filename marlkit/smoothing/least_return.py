"""`certify_return`: setting the tree search up, and checking what it finds."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from marlkit.core.actions import greedy_actions
from marlkit.core.env import Frame, SnapshotError, TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Count, Finite, Positive, Seed, checked
from marlkit.core.policy import Policy, acting
from marlkit.envs.snapshots import verify_snapshots
from marlkit.envs.unseeded import OpenInstance, UnseededState
from marlkit.learning.progress import ReportProgress
from marlkit.learning.rollout import rollout
from marlkit.smoothing.audit import audit
from marlkit.smoothing.bank import Bank, Stream
from marlkit.smoothing.crop import ValueGate, observed_limits
from marlkit.smoothing.gates import Gate, Level, VoteGate
from marlkit.smoothing.return_certificate import ReturnCertificate, return_certificate
from marlkit.smoothing.settings import Radius, Smoothing
from marlkit.smoothing.stopping import check_enough_samples
from marlkit.smoothing.terms import Terms, shown, terms_for, trusting
from marlkit.smoothing.tree import Path, Tree
from marlkit.smoothing.widening import Clock, search_levels
from marlkit.smoothing.witness import earned_in, history_of, replay


@dataclass(frozen=True, kw_only=True)
class Search:
    """The arguments of `certify_return`."""

    radii: Annotated[list[Radius], Meta(min_length=1, max_length=1000)]
    seed: Seed
    method: Literal["sound", "paper", "crop"]
    horizon: Count | None
    least_reward: Finite | None
    seconds: Positive
    memory_gib: Annotated[float, Meta(ge=0.001, le=1e6)]
    value_limits: Annotated[list[Finite], Meta(min_length=2, max_length=2)] | None

    def __post_init__(self) -> None:
        if self.value_limits and self.method != "crop":
            raise MarlkitError("value_limits are for method='crop'.")

    def steps_in(self, team: TeamEnv) -> int:
        if horizon := self.horizon or team.spec.horizon:
            return horizon
        raise MarlkitError(
            "The environment declares no time limit. Give a horizon, or set its "
            "metadata['horizon']."
        )


def certify_least_return(
    policy: Policy,
    team: TeamEnv,
    settings: Smoothing,
    search: Search,
    report: ReportProgress,
    open_instance: OpenInstance | None = None,
) -> ReturnCertificate:
    """Search the tree from `search.seed`. The bound also covers what `open_instance` opens."""
    task, horizon, radii = team.spec, search.steps_in(team), sorted(set(search.radii))
    covers_vote = search.method == "sound" and not policy.initial_memory(1, 1)
    levels = [Level(r, deployed) for deployed in (False, True)[: 1 + covers_vote] for r in radii]
    terms = terms_for(settings, policy, task.size * horizon)
    # Only the true worst path of each level must stay open, and each decision on it is cut by one
    # of fewer than 2K mistakes: see docs/guarantees.md.
    delta = terms.alpha / (2 * task.actions * terms.decisions * len(levels))
    if search.method == "sound":
        check_enough_samples(settings, radii[-1], 1, delta)
    declared_floor = team.least_reward if search.least_reward is None else search.least_reward
    least_reward = checked("least_reward", declared_floor, Finite | None)
    if least_reward is not None:
        terms = trusting(terms, f"that no step earns less than {shown(least_reward, 6)}")
    verify_snapshots(team, search.seed, horizon)
    with acting(policy), ExitStack() as instances:
        unseeded = UnseededState(team, search.seed)
        unseeded.probe(horizon, open_instance, instances)
        _play_without_noise(policy, team, search.seed, horizon)
        unseeded.compare_reset()
        clock = Clock(search.seconds)
        gate = _gate(policy, team, settings, search, terms, delta, levels, clock)
        is_stale, frames = True, {}
        while is_stale:
            with unseeded.forbid_use() as reset:
                tree = Tree(team, reset(), gate, horizon, least_reward, clock.tick)
                audit(gate.bank, gate.viewer.latest(tree.root.views))
                scans = search_levels(tree, levels, search.memory_gib * 2**29, clock, report)
            if tree.outlived_horizon and search.horizon is None:
                raise MarlkitError(
                    f"An episode went on past the declared time limit of {horizon}. Give a horizon."
                )
            # A path that no probe played may leave state behind, which the search did not taint.
            is_stale = unseeded.compare_reset()
            paths = {scan.worst for scan in scans.values() if scan.worst.actions}
            # Twice, since the first replay may create the state that the second one changes.
            for path in (*paths, *paths):
                frames[path] = replay(team, search.seed, path.actions)
                is_stale |= unseeded.compare_reset()
                if not is_stale:
                    _check_return(path, frames[path], "from a reset")
            clock.seconds = clock.elapsed + search.seconds
        for path in paths:
            audit(gate.bank, history_of(frames[path], path.actions, policy.reads_state))
            if open_instance:
                instance, _ = instances.enter_context(open_instance())
                _check_return(
                    path, replay(instance, search.seed, path.actions), "in a new instance"
                )
    return return_certificate(
        terms,
        task,
        scans,
        method=search.method,
        env_seed=search.seed,
        horizon=horizon,
        least_reward=least_reward,
        value_limits=gate.limits if isinstance(gate, ValueGate) else None,
        nodes=tree.nodes,
        samples_drawn=gate.samples_drawn,
        seconds=clock.elapsed,
    )


class _HorizonReachedError(Exception):
    """Stops a rollout."""


def _play_without_noise(policy: Policy, team: TeamEnv, seed: int, horizon: int) -> None:
    """Play the policy's own episode, which reaches states that random play does not."""
    step_indices = count()

    def stop_at_horizon(*_: object) -> None:
        if next(step_indices) == horizon:
            raise _HorizonReachedError

    with suppress(_HorizonReachedError):
        rollout(team, policy, np.array([seed]), range(1), greedy_actions, stop_at_horizon)


def _gate(
    policy: Policy,
    team: TeamEnv,
    settings: Smoothing,
    search: Search,
    terms: Terms,
    delta: float,
    levels: Sequence[Level],
    clock: Clock,
) -> Gate:
    # One draw of entropy for the whole search: a view that is sampled again gets no second chance.
    fixed = replace(settings, seed=np.random.SeedSequence(settings.seed).entropy)  # type: ignore[arg-type]
    bank = Bank(policy, team.spec, fixed, Stream.SAMPLES, stops_early=search.method == "sound")
    shared = bank, terms, delta, search.memory_gib * 2**29, clock.tick
    if search.method == "sound":
        return VoteGate(*shared, levels=levels)
    if policy.stochastic:
        raise MarlkitError("CROP smooths action values, and this policy's scores are logits.")
    low, high = search.value_limits or observed_limits(policy, team, search.seed)
    if not (low < high and math.isfinite(high - low)):
        raise MarlkitError(f"CROP needs value_limits with low < high, and has {low:g}, {high:g}.")
    return ValueGate(*shared, limits=(low, high))


def _check_return(path: Path, frames: Sequence[Frame], source: str) -> None:
    """`frames` are from a replay of `path` without snapshots, which `source` describes."""
    if earned_in(frames) != path.earned:
        raise SnapshotError(
            f"A snapshot does not replay: a path earned {path.earned:g} through snapshots, and "
            f"{earned_in(frames):g} {source}"
        )
