"""`harden`: distil, practise under noise, and distil again."""

import time
import warnings
from collections.abc import Iterator, Mapping
from copy import copy, deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from marlkit.core.actions import epsilon_greedy_actions, greedy_actions
from marlkit.core.algorithm import Algorithm, find_algorithm
from marlkit.core.devices import Device
from marlkit.core.env import TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.files import write_json
from marlkit.core.options import (
    Count,
    Natural,
    NonNegative,
    Seed,
    checked,
    configure,
    option_names,
    refuse_unknown_options,
)
from marlkit.core.policy import Policy
from marlkit.core.policy_file import Origin
from marlkit.envs.opening import EnvLike, open_env
from marlkit.experiments.hardening_report import Comparison, Hardening, compare_returns
from marlkit.learning.checksums import weights_checksum
from marlkit.learning.jobs import new_policy, online_source, seeded_torch
from marlkit.learning.journal import JournalConfig
from marlkit.learning.loop import Audience, learn
from marlkit.learning.playing import EpisodeCount, play
from marlkit.learning.progress import progress_bar, unreported
from marlkit.learning.run_folder import HARDENING_FILE, Folder, RunFolder, run_folder
from marlkit.learning.seeds import SeedRange
from marlkit.learning.settings import EnvSource, Settings
from marlkit.nets.plain import Scorer, fit_policy
from marlkit.nets.pymarl import ImportedPolicy
from marlkit.smoothing.distillation import DistillationConfig, distil
from marlkit.smoothing.episode import certify_episode
from marlkit.smoothing.smoothed import SmoothedPolicy

STUDENT = "mappo"
NETWORK = {"net": "mlp", "width": 128, "layers": 2, "shared": True, "previous_action": True}
NO_CLOCK = {"position": "none", "state": False}
"""In a deterministic world, a step number would let the student ignore what it sees."""
HASTY, PATIENT = {"entropy": 0.02, "gamma": 0.97}, {"entropy": 0.005, "gamma": 0.995}
"""The first presses agents to get on. The second is for games where a short view would let them
put off a risk for ever."""
PRACTICE = (("distilled", HASTY), ("distilled", PATIENT), ("blank", HASTY))
"""The start and the options, which attempts take in turn. A student that could copy only part of
its teacher's plan may never find its way out of that part."""
PRACTICE_RATE = 1e-3
HELD_NOISE = 1.5
"""In units of σ. Like an attacker, noise that stays can keep an agent stuck."""
DOUBT = 0.05
VOTES = 101
RADIUS_SAMPLES = 1000
ACCEPTANCE_ALPHA = 0.01
"""The probability of accepting a loss above `max_return_loss`, over all students together."""
MIN_EPISODES = 100
"""With fewer, a student that loses in many episodes could tie in all that are played."""


@dataclass(frozen=True, kw_only=True)
class Effort:
    steps: Natural = 400_000
    """Of practice; 0 only distils."""
    attempts: Count = 3
    """Practice restarts until a student is accepted, up to this many times in all."""
    updates: Count = 1000
    """In each distillation."""
    episodes: EpisodeCount = 300
    """That each return is measured on; raised to `MIN_EPISODES`."""


def harden(
    policy: Policy | Scorer,
    env: EnvLike,
    sigma: float = 0.1,
    seed: int = 0,
    *,
    max_return_loss: float = 0.0,
    out: Folder = None,
    overwrite: bool = False,
    progress: bool = False,
    device: Device | None = None,
    **options: Any,
) -> Policy:
    """Train a student that plays like `policy`, and certifies at larger radii when smoothed.

    Args:
        policy: The teacher: a marlkit policy, a torch module or a function. It is not modified.
        env: The environment to train and compare in.
        sigma: The standard deviation of the noise that the student will be smoothed with.
        seed: Of all randomness.
        max_return_loss: The mean return that the student may lose, as a fraction of the
            teacher's gain over random play.
        out: The run's output directory. A teacher from that directory is kept there, as
            start.safetensors.
        overwrite: Replace the run in `out`.
        progress: Show progress bars.
        device: Where the student learns; by default, where `policy` is.
        **options: `steps`, `attempts`, `updates` and `episodes`, and the student's `net`,
            `width`, `layers`, `shared` and `previous_action`.

    Returns:
        The first student that is within `max_return_loss`, or else a copy of the teacher, with
        a warning. Its `report` says which, and compares the student with the teacher.
    """
    smoothed, seed = SmoothedPolicy(policy, sigma, device=device), checked("seed", seed, Seed)
    sigma, kind = smoothed.settings.sigma, find_algorithm(STUDENT)
    max_return_loss = checked("max_return_loss", max_return_loss, NonNegative)
    _check_option_names(options, kind)
    effort = configure(Effort, options)
    effort = replace(effort, episodes=max(effort.episodes, MIN_EPISODES))
    with open_env(env) as (team, label), seeded_torch(seed):
        teacher = fit_policy(smoothed.policy, team.spec)
        untrained = new_policy(kind, team.spec, NETWORK | options | NO_CLOCK)
        untrained.to(teacher.input_device).origin = origin = Origin(kind, label.name)
        settings = Settings(
            job="harden",
            algorithm=STUDENT,
            envs=(EnvSource(label.name, team.max_copies, label.checksum),),
            seed=seed,
            options={"sigma": sigma, "max_return_loss": max_return_loss}
            | asdict(effort)
            | asdict(untrained.config),
            learned_from=weights_checksum(teacher) if out and teacher.file else "",
        )
        with run_folder(out, settings, overwrite, start=teacher) as run:
            began = time.monotonic()
            school = _School(team, origin, sigma, effort, seed, progress)
            student, report = school.select_student(teacher, untrained, max_return_loss)
            result = student if report.accepted else _copy_teacher(teacher, label.name)
            result.report = report
            if run:
                _save_result(run, result, time.monotonic() - began)
    if not report.accepted:
        warnings.warn(report.summary(), stacklevel=2)
    return result


def _check_option_names(options: Mapping[str, Any], kind: type[Algorithm]) -> None:
    supported = [*option_names(Effort), *NETWORK]
    training_options = option_names(kind.Config, kind.Policy.Config, JournalConfig)
    for name in (*training_options, "resume", "callback", "preset", "reward_scales"):
        if name in options and name not in supported:
            raise MarlkitError(
                f"The option {name!r} of train does not apply to harden, whose options are "
                f"sigma, max_return_loss, {', '.join(supported)}."
            )
    refuse_unknown_options(options, [*supported, "sigma", "max_return_loss"])


def _copy_teacher(teacher: Policy, env_name: str | None) -> Policy:
    if teacher.origin is None:
        # A user's module or function may not support deepcopy, so its weights are shared.
        return copy(teacher)
    result = deepcopy(teacher)
    result.origin = replace(teacher.origin, env=env_name)
    return result


def _save_result(run: RunFolder, policy: Policy, seconds: float) -> None:
    """Write the run, or only the report if `policy` is a teacher that has no file format."""
    report = policy.report
    is_savable = policy.origin is not None or isinstance(policy, ImportedPolicy)
    if is_savable:
        run.begin()
    elif run.is_staged:
        raise MarlkitError(
            f"{run.directory} still holds its previous run, since this teacher cannot be saved. "
            f"{report.summary()}"
        )
    write_json(run.path / HARDENING_FILE, "hardening", report.to_dict())
    if is_savable:
        run.finish(policy, seconds, curve=[])


class _School:
    def __init__(
        self, team: TeamEnv, origin: Origin, sigma: float, effort: Effort, seed: int, progress: bool
    ) -> None:
        self._team, self._origin, self._sigma = team, origin, sigma
        self._effort, self._progress = effort, progress
        self._attempt_count = effort.attempts if effort.steps else 0
        self._seed, self._rng = seed, np.random.default_rng(seed)
        self._seeds = SeedRange.VALIDATION.derive_seeds(seed, effort.episodes)

    def select_student(
        self, teacher: Policy, untrained: Policy, max_return_loss: float
    ) -> tuple[Policy, Hardening]:
        """Return the first student within `max_return_loss`, or else the one that loses least.

        The sequence of students does not depend on `max_return_loss`, so a second call with the
        reported `required_return_loss` accepts one.
        """
        play_seeds = partial(play, self._team, seeds=self._seeds)
        teacher_outcomes = play_seeds(teacher, choose=greedy_actions)
        (action_rng,) = self._rng.spawn(1)
        choose_randomly = partial(epsilon_greedy_actions, rng=action_rng, epsilon=1.0)
        random_outcomes = play_seeds(untrained, choose=choose_randomly)
        # Bonferroni's correction: the bound holds for whichever student the episodes select.
        alpha = ACCEPTANCE_ALPHA / (self._attempt_count + 1)
        candidates: list[tuple[Comparison, Policy, bool]] = []
        for student, vote_seed, practised in self._train_students(teacher, untrained):
            smoothed = SmoothedPolicy(student, self._sigma, votes=VOTES, seed=vote_seed)
            vote, unsmoothed = (
                play_seeds(player, choose=greedy_actions)
                for player in (smoothed.fitted_to(self._team.spec), student)
            )
            comparison = compare_returns(teacher_outcomes, random_outcomes, vote, unsmoothed, alpha)
            candidates.append((comparison, student, practised))
            if comparison.required_return_loss <= max_return_loss:
                break
        comparison, student, practised = min(candidates, key=lambda each: each[0].loss_bound)
        return student, Hardening(
            **vars(comparison),
            sigma=self._sigma,
            max_return_loss=max_return_loss,
            accepted=comparison.required_return_loss <= max_return_loss,
            kept=comparison.required_return_loss == 0,
            teacher_radius=self._certify_radius(teacher),
            hardened_radius=self._certify_radius(student),
            practised=practised,
        )

    def _train_students(
        self, teacher: Policy, untrained: Policy
    ) -> Iterator[tuple[Policy, int, bool]]:
        """Yield each student, a seed for its vote's noise, and whether it had practice.

        The student without practice comes last, since it is the least robust.
        """
        distilled = self._distil(teacher, untrained, DOUBT if self._attempt_count else 0)
        distilled_seed = self._new_seed()
        starts = {"distilled": distilled, "blank": untrained}
        for start, style in islice(cycle(PRACTICE), self._attempt_count):
            expert = self._practise(deepcopy(starts[start]), style)
            student = self._distil(expert, untrained, 0)
            # The critic is the expert's, since fine-tuning and agent importance need one.
            student.critic = expert.critic
            yield student, self._new_seed(), True
        yield distilled, distilled_seed, False

    def _distil(self, teacher: Policy, untrained: Policy, doubt: float) -> Policy:
        student = deepcopy(untrained)
        config = DistillationConfig(noise=self._sigma, updates=self._effort.updates, doubt=doubt)
        with progress_bar("Distilling", self._progress) as report:
            distil(teacher, student, self._team, config, self._rng, report)
        return student

    def _practise(self, pupil: Policy, style: dict[str, float]) -> Policy:
        noise = {"noise": self._sigma, "held_noise": HELD_NOISE * self._sigma}
        length = {"steps": self._effort.steps, "lr": PRACTICE_RATE}
        options = style | noise | length
        kind, seed = self._origin.algorithm, self._new_seed()
        source = online_source(kind, pupil, [self._team], ["practice"], options, seed)
        return learn(source, Audience("Practising", self._progress))

    def _certify_radius(self, policy: Policy) -> float | None:
        smoothed = SmoothedPolicy(policy, self._sigma, RADIUS_SAMPLES, VOTES, seed=self._seed)
        voting, env_seed = smoothed.fitted_to(self._team.spec), int(self._seeds[0])
        try:
            return certify_episode(voting, self._team, env_seed, None, unreported).radius
        except MarlkitError:
            # Distillation also takes teachers that the audit refuses, such as centralised ones.
            return None

    def _new_seed(self) -> int:
        return int(self._rng.integers(1 << 32))
