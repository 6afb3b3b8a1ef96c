"""Bounds on the mean return and the win rate, against attacks whose effect is known."""

import json

import numpy as np
import pytest
from scipy import stats

import marlkit
from helpers import Scripted
from marlkit import MarlkitError, SmoothedPolicy
from marlkit.smoothing import bounds
from oracles import Game, RunningSum, one_choice, sign


def test_vectors():
    returns = [0] * 100 + [10] * 300 + [20] * 600
    means = [bounds.mean_return_bound(returns, 0, 0.05, budget / 0.2) for budget in (0, 0.1, 0.2)]
    assert means == pytest.approx([14.225954, 10.858879, 7.331826], abs=5e-7)
    assert bounds.win_rate_bound(900, 1000, 0.05, 0.5) == pytest.approx(0.754954, abs=5e-7)


def test_each_bound_fails_at_most_at_rate_alpha_and_the_estimate_does_not():
    """The return is a function of one noisy number, which the attacker moves by σ/2."""
    rng, runs, alpha, levels = np.random.default_rng(0), 1000, 0.1, np.array([-1, 0, 1])
    true_mean, true_wins = -3 + stats.norm.sf(levels + 0.5).sum(), stats.norm.sf(-0.5)
    false = np.zeros(3)
    for noise in rng.normal(size=(runs, 100)):
        returns, wins = -3 + (noise[:, None] > levels).sum(1), (noise > -1).sum()
        false += [
            bounds.mean_return_bound(returns, -3, alpha, 0.5) > true_mean,
            bounds.win_rate_bound(wins, 100, alpha, 0.5) > true_wins,
            bounds.mean_return_bound(returns, -3, 1, 0.5) > true_mean,
        ]
    assert false[0] <= alpha * runs < false[2]
    assert 0 < false[1] <= alpha * runs


class Winnable(Game):
    def step(self, actions, copies):
        frame = super().step(actions, copies)
        frame.won[frame.terminated] = frame.rewards[frame.terminated, 0] > 0
        return frame


def four_looks(seen):
    """It is won by playing 1 at the fourth step."""
    leads_to = [[1, 1], [2, 2], [3, 3], [-1, -1]]
    return Winnable([[[seen, 0]]] * 4, [[0, 0]] * 3 + [[0, 1]], leads_to, 4, 0).face()


def test_the_running_sum_oracle():
    policy = SmoothedPolicy(RunningSum(9, None), 0.2, votes=1, seed=0)
    env = four_looks(0.1)
    env.team.max_copies = 2000
    found, worst = policy.certify_expected_return(env, [0.1], episodes=40_000), stats.norm.cdf(0.5)
    assert worst - 0.012 < found.win_rate_bounds[0.1] <= worst
    assert worst - 0.02 < found.bounds[0.1] <= worst
    assert 0.19 < found.half_wins_budget <= 0.2
    assert marlkit.evaluate(policy, four_looks(0.05), 2000).win_rate == pytest.approx(
        worst, abs=0.03
    )
    assert json.loads(found.to_json(), parse_constant=pytest.fail)["min_return"] == 0
    for words in ("deployed vote of 1 ", "win rate of at least 68", "40,000 episodes"):
        assert words in found.statement


def test_more_votes_let_the_attacker_move_more_noise():
    policy = SmoothedPolicy(sign, 0.1, votes=25, seed=0)
    found = policy.certify_expected_return(one_choice([0.04, 0], [0, 1]).face(), [0.03], 0, 2000)
    truth = stats.binom.sf(12, 25, stats.norm.cdf(0.1))
    as_if_one_vote = stats.norm.cdf(stats.norm.ppf(found.mean_return - 0.04) - 0.3)
    assert 0.3 < found.bounds[0.03] <= truth < as_if_one_vote
    assert found.win_rate_bounds is None


def test_a_state_that_all_agents_read_counts_once():
    """With noise of its own for each agent, the team would lose faster than the bound allows."""

    class ReadsState(marlkit.Policy):
        reads_state = True

        def forward(self, observation, memory):
            return sign(observation.state), ()

    class Shifted(Game):
        def _show(self, copies):
            frame = super()._show(copies)
            frame.states[:] = self.state
            return frame

    majority = np.indices((2, 2, 2)).sum(0) >= 2
    game = Shifted([[[0, 0]] * 3], [majority * 1.0], np.full((1, 2, 2, 2), -1), 1, 0)
    game.max_copies, game.state = 2000, 0.1
    policy = SmoothedPolicy(ReadsState(game.spec), votes=1, seed=0)
    bound = policy.certify_expected_return(game.face(), [0.2], episodes=40_000).bounds[0.2]
    game.state = -0.1
    assert 0.13 < bound <= marlkit.evaluate(policy, game.face(), 40_000).mean_return


def test_the_default_floor_needs_a_time_limit_that_is_enforced():
    policy = SmoothedPolicy(sign, votes=1, seed=0)
    env = Scripted(see=lambda *_: [0.1, 0], least_reward=-1.0, horizon=2)
    found = policy.certify_expected_return(env, episodes=5)
    assert (found.min_return, "no episode earns less than -2" in found.statement) == (-2, True)
    env.metadata["horizon"], env.max_cycles = None, 2
    with pytest.raises(MarlkitError, match="Give min_return"):
        policy.certify_expected_return(env, episodes=10_000_000)


def test_it_needs_no_snapshots_and_names_mistakes():
    def env():
        return Scripted(see=lambda *_: [0.1, 0], reward=lambda *x: x[2], snapshots=False)

    policy = SmoothedPolicy(sign, votes=1, seed=0)
    assert 3.5 < policy.certify_expected_return(env, 0.01, 0, 300).bounds[0.01] < 5.05
    for misuse, message in [
        (lambda: policy.certify_expected_return(env, episodes=5), "Give min_return"),
        (lambda: policy.certify_expected_return(env, min_return=6, episodes=50), "is no floor"),
        (lambda: policy.certify_expected_return(env, [-1], 0), "budgets"),
        (lambda: SmoothedPolicy(sign, scope="step").certify_expected_return(env), "do not chain"),
    ]:
        with pytest.raises(MarlkitError, match=message):
            misuse()
