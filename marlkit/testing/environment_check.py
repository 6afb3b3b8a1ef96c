"""`check_env`."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from marlkit.core.env import Frame, SnapshotError, TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Seed, checked
from marlkit.core.spec import TeamSpec
from marlkit.envs.copies import UNSEEDABLE, PettingZooCopies
from marlkit.envs.failures import EnvError
from marlkit.envs.keepers import Replaying
from marlkit.envs.opening import EnvLike, open_env
from marlkit.envs.snapshots import offers_snapshots, verify_snapshots
from marlkit.learning.seeds import SeedRange
from marlkit.testing import env_findings
from marlkit.testing.findings import (
    Check,
    Finding,
    attempt,
    counted,
    explain,
    none_failed,
    skipped_after,
)
from marlkit.testing.random_play import Play, play_at_random

MAX_STEPS = 1_000_000
"""In all the episodes together."""
_AFTER_PLAY = ("masks", "deaths", "rewards", "state", "time-outs", "repeatability", "snapshots")
_REPAIR_PLAY = (
    'Repair reset or step. If an action was refused, forbid it in an "action_mask", in the '
    "observation or the info."
)
_REPAIR_SEED = (
    "Draw only from the environment's own generator, seed it in reset(seed), and carry nothing "
    "over from the episode before. Until then it trains, but certify_return refuses it."
)


@dataclass(frozen=True)
class EnvCheck(Check):
    """A figure is None if a failure came before it was measured."""

    agents: int | None = None
    features: int | None = None
    actions: int | None = None
    """Both are the most that any agent has."""
    state_size: int | None = None
    horizon: int | None = None
    bytes_per_step: int | None = None
    """In a replay buffer or a dataset."""
    steps_per_second: float | None = None


def check_env(env: EnvLike, episodes: int = 8, seed: int = 0, *, max_steps: int = 1000) -> EnvCheck:
    """Play `episodes` random episodes twice, each for up to `max_steps`, and report on them.

    What marlkit refuses to open, such as an unknown name or continuous actions, raises.
    """
    episodes = checked("episodes", episodes, Annotated[int, Meta(ge=1, le=4096)])
    max_steps = checked("max_steps", max_steps, Annotated[int, Meta(ge=1)])
    if episodes * max_steps > MAX_STEPS:
        raise MarlkitError(f"episodes × max_steps is limited to {MAX_STEPS:,}.")
    seeds = SeedRange.EVALUATION.derive_seeds(checked("seed", seed, Seed), episodes).tolist()
    with ExitStack() as stack:
        try:
            team, label = stack.enter_context(open_env(env))
        except Exception as error:
            if isinstance(error, MarlkitError) and not isinstance(error, EnvError):
                raise
            fix = "Repair the constructor, the spaces, reset or state."
            failure = Finding("spaces", "failed", explain(error), fix)
            return EnvCheck("The environment", False, (failure,))
        findings, play = _examine(team, seeds, max_steps)
    spec, step_bytes = team.spec, _step_bytes(team.spec)
    return EnvCheck(
        label.name or "The environment",
        none_failed(findings),
        (env_findings.spaces(spec), *findings, env_findings.memory(step_bytes)),
        agents=spec.size,
        features=spec.features,
        actions=spec.actions,
        state_size=spec.state_size,
        horizon=spec.horizon,
        bytes_per_step=step_bytes,
        steps_per_second=play.steps_per_second if play else None,
    )


def _examine(team: TeamEnv, seeds: list[int], max_steps: int) -> tuple[list[Finding], Play | None]:
    try:
        play = play_at_random(team, seeds, max_steps)
        # Backwards, so that a seed gets another copy, and follows another episode.
        again = play_at_random(team, seeds[::-1], max_steps)
    except Exception as error:
        failure = Finding("play", "failed", explain(error), _REPAIR_PLAY)
        return [failure, *skipped_after(failure, [*_AFTER_PLAY, "speed"])], None
    findings = [
        env_findings.played(play),
        env_findings.masks(team, play),
        env_findings.deaths(team, play),
        env_findings.rewards(team, play),
        env_findings.state(team, play),
        env_findings.time_outs(team, play),
        attempt("repeatability", lambda: _compare(team, seeds, play, again), _REPAIR_SEED),
    ]
    if failures := [finding for finding in findings if finding.status == "failed"]:
        findings += skipped_after(failures[0], ["snapshots"])
    else:
        findings.append(_snapshots(team, seeds[0], max_steps))
    # The second time, nothing is still to be compiled or started.
    return [*findings, env_findings.speed(team, again)], again


def _compare(team: TeamEnv, seeds: list[int], play: Play, backwards: Play) -> str:
    if not team.is_seedable:
        raise MarlkitError(f"{UNSEEDABLE}.")
    for seed, first, second in zip(seeds, play.episodes, backwards.episodes[::-1], strict=True):
        for step, (ours, theirs) in enumerate(zip(first, second, strict=True)):
            for name, digest in ours.digests.items():
                if digest != theirs.digests[name]:
                    raise MarlkitError(
                        f"Seed {seed} and the same actions gave other `{name}` at step {step}."
                    )
    starts = {(e[0].digests["features"], e[0].digests["states"]) for e in play.episodes}
    variety = f"{counted(len(seeds), 'seed')} gave {counted(len(starts), 'distinct start')}"
    return f"The same seed and actions gave the same episode. {variety}."


def _snapshots(team: TeamEnv, seed: int, max_steps: int) -> Finding:
    if not offers_snapshots(team):
        return Finding("snapshots", "skipped", str(team.no_snapshots()))
    try:
        verify_snapshots(team, seed, max_steps)
    except Exception as error:
        fix = (
            "Keep all that decides the future inside the environment and its snapshots. To do "
            'without certify_return, set metadata["snapshots"] = False, or a TeamEnv\'s '
            "snapshot_obstacle."
        )
        has_own_fix = isinstance(error, MarlkitError) and not isinstance(
            error, SnapshotError | EnvError
        )
        return Finding("snapshots", "failed", explain(error), None if has_own_fix else fix)
    if not isinstance(team, PettingZooCopies):
        return Finding("snapshots", "ok", "Its own snapshots are exact.")
    if isinstance(team.keeper, Replaying):
        detail = "Exact, by replaying the seed and the actions, which slows certify_return."
        return Finding("snapshots", "ok", detail)
    return Finding("snapshots", "ok", "Exact, by copying the environment.")


def _step_bytes(spec: TeamSpec) -> int:
    frame = Frame.blank(spec, 1)
    actions_and_reward = 8 * (spec.size + 1)
    return frame.features.nbytes + frame.masks.nbytes + frame.states.nbytes + actions_and_reward
