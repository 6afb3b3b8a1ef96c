"""`certify_expected_return`: bounds from whole noisy episodes, after Kumar et al. (2022)."""

import math
import zlib
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray
from scipy.special import ndtri

from marlkit.core.actions import Actions, greedy_actions
from marlkit.core.env import ABORTED, UNDECIDED, Frame, TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.identity import IdentifiedResult
from marlkit.core.options import Finite, Seed
from marlkit.core.policy import acting
from marlkit.envs.copies import UNSEEDABLE
from marlkit.learning.playing import EpisodeCount, evaluation_of, play
from marlkit.learning.progress import ReportProgress
from marlkit.learning.seeds import SeedRange
from marlkit.smoothing.audit import audit
from marlkit.smoothing.bounds import Floats, lower_bound, mean_return_bound, win_rate_bound
from marlkit.smoothing.episode import play_episode
from marlkit.smoothing.radii import FLOAT32_ERROR
from marlkit.smoothing.settings import Radius
from marlkit.smoothing.terms import Terms, conditions, shown, terms_for, trusting
from marlkit.smoothing.voting import VotingPolicy

MIN_REPEATS = 30
"""With fewer, independent episodes could be equal within each batch by chance."""
NOTHING_TO_BOUND = (
    "The environment reports no wins and declares no floor. Give min_return: a return that no "
    "episode can fall below."
)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The arguments of `certify_expected_return`."""

    budgets: Annotated[list[Radius], Meta(min_length=1, max_length=1000)]
    min_return: Finite | None
    episodes: EpisodeCount
    seed: Seed


@dataclass(frozen=True, kw_only=True)
class ExpectedReturnCertificate(IdentifiedResult, Terms):
    """Of the deployed vote; `samples` counts episodes.

    The dicts go by budget: the ℓ2 norm of an episode's perturbations, over all agents and steps.
    """

    mean_return: float
    win_rate: float | None
    bounds: dict[float, float] | None
    """The least mean return; None without a known `min_return`."""
    win_rate_bounds: dict[float, float] | None
    """None if the environment never says who won."""
    half_wins_budget: float | None = field(repr=False)
    """The largest budget at which half the games are certified as wins, or 0."""
    min_return: float | None = field(repr=False)
    aborted_episodes: int = field(repr=False)
    """The bounds count each as lost, with a return of `min_return`."""
    env_seed: int = field(repr=False)
    statement: str = field(default="", repr=False)

    def summary(self) -> str:
        wins = ""
        if self.half_wins_budget is not None:
            wins = f", win rate {self.win_rate:.1%}"
        if self.half_wins_budget:
            wins += (
                f". Half the games are certified up to a budget of {shown(self.half_wins_budget)}"
            )
        return f"Under noise alone: mean return {self.mean_return:.2f}{wins}.\n{self.statement}"


def certify_expected_return(
    voting: VotingPolicy, team: TeamEnv, trial: Trial, report: ReportProgress
) -> ExpectedReturnCertificate:
    if not team.is_seedable:
        raise MarlkitError(
            f"{UNSEEDABLE}, so the certified episodes may be those of training. Give reset() a "
            "seed parameter."
        )
    settings, floor, budgets = voting.bank.settings, trial.min_return, sorted(set(trial.budgets))
    floor = _declared_floor(team) if floor is None else floor
    seeds = SeedRange.CERTIFICATION.derive_seeds(trial.seed, trial.episodes)
    first = play_episode(voting, team, int(seeds[0]))
    with acting(voting.base):
        audit(voting.bank, first.history)
    if floor is None and first.won == UNDECIDED and not first.aborted:
        raise MarlkitError(NOTHING_TO_BOUND)
    monitor = _EpisodeMonitor(voting.reads_state)
    outcomes = play(team, voting, seeds, greedy_actions, report, monitor.watch)
    monitor.check_independence(outcomes.returns)
    evaluation, aborted = evaluation_of(outcomes), outcomes.won == ABORTED
    if aborted.all():
        raise MarlkitError(f"The environment aborted all {trial.episodes:,} episodes.")
    returns = outcomes.returns[~aborted]
    if floor is None and evaluation.win_rate is None:
        raise MarlkitError(NOTHING_TO_BOUND)
    if floor is not None and returns.min() < floor and not math.isclose(returns.min(), floor):
        raise MarlkitError(
            f"An episode earned {returns.min():g}, so min_return={floor:g} is no floor. Lower it."
        )
    # The split is fixed before any episode is seen, which whether wins are reported is not.
    alpha = settings.alpha if floor is None else settings.alpha / 2
    rounding = FLOAT32_ERROR * math.sqrt(monitor.largest * outcomes.lengths.max())
    # Each of the votes sees the perturbation, so the noise as a whole moves √votes times as far.
    unit = settings.sigma / math.sqrt(settings.votes)
    shifts = {budget: (budget + rounding * (budget > 0)) / unit for budget in budgets}
    bounds = win_rate_bounds = half_wins = None
    if floor is not None:
        # An aborted episode could have gone on to earn the least possible.
        returns = np.where(aborted, floor, outcomes.returns)
        bounds = {b: mean_return_bound(returns, floor, alpha, x) for b, x in shifts.items()}
    if evaluation.win_rate is not None:
        wins = int((outcomes.won == 1).sum()), trial.episodes, alpha
        win_rate_bounds = {budget: win_rate_bound(*wins, x) for budget, x in shifts.items()}
        half_wins = max(0.0, unit * float(ndtri(lower_bound(*wins))) - rounding)
    terms = replace(
        terms_for(settings, voting.base, decisions=1),
        samples=trial.episodes,
        beta=0.0,
        window=None,
        perturbed=("observations", "the state")[: 1 + voting.reads_state],
    )
    if floor is not None:
        terms = trusting(terms, f"that no episode earns less than {shown(floor, 6)}")
    certificate = ExpectedReturnCertificate(
        **vars(terms),
        mean_return=evaluation.mean_return,
        win_rate=evaluation.win_rate,
        bounds=bounds,
        win_rate_bounds=win_rate_bounds,
        half_wins_budget=half_wins,
        min_return=floor,
        aborted_episodes=int(aborted.sum()),
        env_seed=trial.seed,
    )
    return replace(certificate, statement=_statement(certificate, budgets))


def _declared_floor(team: TeamEnv) -> float | None:
    """An attacker may lengthen an episode, so only an enforced time limit bounds its losses."""
    if team.least_reward is not None and team.least_reward >= 0:
        return 0.0
    if team.least_reward is not None and team.spec.horizon and team.enforces_horizon:
        return team.spec.horizon * team.least_reward
    return None


@dataclass
class _EpisodeMonitor:
    reads_state: bool
    largest: float = 0.0
    """The largest squared norm of what a team has read at one step."""
    start_checksums: list[int] = field(default_factory=list)
    """Of each episode's first observations."""
    batch_starts: list[int] = field(default_factory=list)
    """The index of the first episode of each batch."""

    def watch(self, copies: NDArray[np.int64], actions: Actions | None, frame: Frame) -> None:
        if actions is None:
            self.batch_starts.append(len(self.start_checksums))
            self.start_checksums += [zlib.crc32(row.tobytes()) for row in frame.features]
        squares = np.square(frame.features, dtype=np.float64).sum((1, 2))
        if self.reads_state:
            squares += np.square(frame.states, dtype=np.float64).sum(1)
        self.largest = max(self.largest, float(squares.max()))

    def check_independence(self, returns: Floats) -> None:
        """Raise if episodes differ between batches, and never within one."""
        for values in (np.array(self.start_checksums), returns):
            # Without the first copy, which has also played the probes.
            batches = [batch[1:] for batch in np.split(values, self.batch_starts[1:])]
            batches = [batch for batch in batches if len(batch) > 2]
            repeat_count = sum(len(batch) - 1 for batch in batches)
            is_uniform = repeat_count >= MIN_REPEATS and not any(map(np.ptp, batches))
            if is_uniform and np.ptp([batch[0] for batch in batches]):
                raise MarlkitError(
                    "The environment's copies play the same episodes from different seeds, so "
                    "those are not independent samples. Seed its generator in reset(seed)."
                )


def _statement(certificate: ExpectedReturnCertificate, budgets: list[float]) -> str:
    def claim(budget: float) -> str:
        parts = []
        if certificate.bounds:
            parts.append(f"a mean return of at least {shown(certificate.bounds[budget])}")
        if certificate.win_rate_bounds:
            parts.append(
                f"a win rate of at least {shown(100 * certificate.win_rate_bounds[budget])}%"
            )
        return f"{' and '.join(parts)} at {shown(budget, 6)}"

    episodes = "episodes"
    if certificate.aborted_episodes:
        episodes += f", of which {certificate.aborted_episodes:,} were aborted and count as worst"
    return (
        f"Except with probability {certificate.alpha:g}, when an attacker who cannot predict the "
        f"noise perturbs the {' and '.join(certificate.perturbed)} by a total ℓ2 norm over all "
        f"agents and steps, the deployed vote of {certificate.votes:,} has "
        f"{'; '.join(map(claim, budgets))} {conditions(certificate, episodes)}."
    )
