"""What a report has to play for: missing evaluations, random play and a replay."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from marlkit.core.env import TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.policy import Policy
from marlkit.core.policy_file import POLICY_FILE
from marlkit.data.policies import load_policy
from marlkit.envs.name_options import check_stored_name
from marlkit.envs.opening import EnvLike, open_env
from marlkit.learning.playing import chooser, evaluation_of, play
from marlkit.learning.progress import ReportProgress
from marlkit.learning.seeds import SeedRange
from marlkit.learning.tasks import task_key
from marlkit.reports.replay import Still, record_stills
from marlkit.reports.stored_runs import UNNAMED, EnvIdentity, Score, StoredRun
from marlkit.testing.random_play import IndifferentPolicy


@dataclass(frozen=True)
class Plan:
    episodes: int
    """With 0, nothing is played."""
    seed: int
    envs: Mapping[EnvIdentity, EnvLike]
    """Those that the user gave, which may therefore run code."""
    most_stills: int


@dataclass
class Measured:
    scores: dict[StoredRun, Score]
    random: Score | None = None
    replayed: StoredRun | None = None
    stills: list[Still] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Sampled(IndifferentPolicy):
    """It takes every legal action equally often."""

    stochastic = True


def identify_envs(envs: Iterable[EnvLike]) -> dict[EnvIdentity, EnvLike]:
    """Key each of `envs` by the name and the checksum that a run records of it."""
    identified = {}
    for env in envs:
        with open_env(env) as (team, label):
            identified[EnvIdentity(task_key(label.name, team.spec), label.checksum)] = env
    return identified


def measure(
    task: str, identity: EnvIdentity, runs: Sequence[StoredRun], plan: Plan, report: ReportProgress
) -> Measured:
    """Whatever fails is named among the problems, and the rest goes on."""
    found = Measured({run: run.score for run in runs if run.score and run.scored_task == task})
    unscored = [run for run in runs if run.finished and run not in found.scores]
    if plan.episodes:
        lost = "The environment could not be played, for random play, evaluations or a replay"
        with _noting(lost, found.problems):
            _play(found, identity, unscored, plan, report)
    logged = {run: run.last_evaluation(task) for run in unscored if run not in found.scores}
    found.scores |= {run: score for run, score in logged.items() if score}
    return found


def _play(
    found: Measured,
    identity: EnvIdentity,
    unscored: Sequence[StoredRun],
    plan: Plan,
    report: ReportProgress,
) -> None:
    env = _safe_env(identity, plan.envs)
    with open_env(env) as (team, label):
        if identity.checksum and label.checksum and identity.checksum != label.checksum:
            raise MarlkitError(
                "Its definition has changed since these runs. Pass the original definition to the "
                "report, with --env (env=)."
            )
        found.random = _score(team, Sampled(), plan, greedy=False)
        for number, run in enumerate(unscored):
            report(number / len(unscored), run.name)
            with _noting(f"{run.name} could not be evaluated", found.problems):
                policy = load_policy(run.folder / POLICY_FILE).fitted_to(team.spec)
                found.scores[run] = _score(team, policy, plan, greedy=True)
    if found.scores:
        found.replayed = max(found.scores, key=lambda run: found.scores[run].mean_return)
        with _noting("There is no replay", found.problems):
            policy = load_policy(found.replayed.folder / POLICY_FILE)
            found.stills = record_stills(policy, env, plan.seed, plan.most_stills)


def _safe_env(identity: EnvIdentity, given: Mapping[EnvIdentity, EnvLike]) -> EnvLike:
    task = str(identity.name)
    # `_play` rejects an environment that has the name and another definition.
    if match := identity.find_match(given) or EnvIdentity(task, None).find_match(given):
        return given[match]
    if task.partition("-")[0] == UNNAMED:
        raise MarlkitError("No name rebuilds it. Pass it to the report, with --env (env=).")
    return check_stored_name(task, "A run", "pass it to the report, with --env (env=)")


def _score(team: TeamEnv, policy: Policy, plan: Plan, greedy: bool) -> Score:
    seeds = SeedRange.EVALUATION.derive_seeds(plan.seed, plan.episodes)
    choose = chooser(policy, greedy, 0, plan.seed)
    played = evaluation_of(play(team, policy, seeds, choose))
    return Score(played.episodes, played.mean_return, played.returns, played.win_rate)


@contextmanager
def _noting(consequence: str, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Another package's environment may raise anything.
        problems.append(
            f"{consequence}. {error if isinstance(error, MarlkitError) else repr(error)}"
        )
