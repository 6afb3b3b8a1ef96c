"""Certifying every action of one episode."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from marlkit.core.actions import Actions, Masks, Scores, greedy_actions
from marlkit.core.batch import Batch
from marlkit.core.env import NO_ACTION, TeamEnv
from marlkit.core.episodes import Ending, Episode
from marlkit.core.errors import MarlkitError
from marlkit.core.observation import Observation
from marlkit.core.policy import Policy, acting
from marlkit.learning.progress import ReportProgress
from marlkit.learning.recording import record
from marlkit.smoothing.audit import audit
from marlkit.smoothing.bank import Bank, Counts, Stream
from marlkit.smoothing.certificates import EpisodeCertificate, episode_certificate
from marlkit.smoothing.importance import episode_importance
from marlkit.smoothing.radii import Preset, error_rate, rounding, step_radii
from marlkit.smoothing.stopping import Rows, check_enough_samples, count_steps, count_until_proved
from marlkit.smoothing.terms import Terms, terms_for
from marlkit.smoothing.voting import VotingPolicy


@dataclass(frozen=True)
class Played:
    episode: Episode
    history: Observation
    """[1,T]"""
    votes: Counts
    """[T,N,A]"""
    won: int
    aborted: bool


def play_episode(voting: Policy, team: TeamEnv, seed: int) -> Played:
    """One episode of a policy whose scores are counts."""
    votes = []

    def choose(scores: Scores, masks: Masks) -> Actions:
        votes.append(scores.astype(np.int64))
        return greedy_actions(scores, masks)

    (shard,) = record(team, voting, np.array([seed]), choose)
    episode = shard.episode(0)
    batch = Batch.pad([episode], reads_state=voting.reads_state)
    history = batch.observation.steps(0, len(votes))
    aborted = bool(shard.endings[0] == Ending.TRUNCATED_UNSEEN)
    return Played(episode, history, np.concatenate(votes), int(shard.won[0]), aborted)


def play_complete_episode(voting: Policy, team: TeamEnv, seed: int) -> Played:
    """`play_episode`, for a certificate that states the episode's return."""
    played = play_episode(voting, team, seed)
    if played.aborted:
        raise MarlkitError(
            f"The environment aborted the episode of seed={seed} at step {len(played.votes)}, so "
            "it has no return to certify. Run it again, or use another seed."
        )
    return played


def certify_episode(
    voting: VotingPolicy, team: TeamEnv, seed: int, radius: float | None, report: ReportProgress
) -> EpisodeCertificate:
    base, task, settings = voting.base, team.spec, voting.bank.settings
    played = play_complete_episode(voting, team, seed)
    history, actions, steps = played.history, played.episode.actions, len(played.votes)
    # The samples are independent of the episode, so its own length is a valid horizon too.
    terms = terms_for(settings, base, task.size * max(task.horizon or 0, steps))
    bank = Bank(base, task, settings, Stream.SAMPLES, stops_early=radius is not None)
    note = f"{steps} steps"
    with acting(base):
        audit(bank, history)
        if radius is None:
            (counts,), _ = bank.count(
                history, None, keep_memories=False, report=lambda done: report(done, note)
            )
            preset = None
        else:
            counts, preset = _prove(bank, terms, history, actions, radius, report)
        weights = episode_importance(base, team, seed, played.episode, history, played.votes)
    slots = {name: slot for slot, name in enumerate(task.names)}
    radii = step_radii(terms, task, history, actions, counts, weights, slots, preset)
    return episode_certificate(terms, radii, float(played.episode.rewards.sum()), seed, radius)


def _prove(
    bank: Bank,
    terms: Terms,
    history: Observation,
    actions: Actions,
    radius: float,
    report: ReportProgress,
) -> tuple[Counts, Preset]:
    delta, remembered = (
        error_rate(terms, preset=True),
        terms.remembered(np.arange(len(actions)) + 1),
    )
    check_enough_samples(bank.settings, radius, int(remembered[-1]), delta)
    norms = radius * np.sqrt(remembered)[:, None] + rounding(history, terms.window)[0]

    def count(steps: Rows, chunk: range) -> Tensor:
        report(chunk.start / bank.size, f"{len(steps)} steps unproved")
        return count_steps(bank, history, steps, chunk)

    masks = history.mask[0].numpy()
    counts, proved = count_until_proved(
        count, bank.chunks, masks, norms / terms.sigma, delta, actions
    )
    report(1, f"{len(actions)} steps")
    return counts, Preset(radius, proved != NO_ACTION)
