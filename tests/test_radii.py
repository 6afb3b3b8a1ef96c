"""The certificates against known answers. Each simulation has a control that must fail it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marlkit
from helpers import Scripted
from marlkit import SmoothedPolicy
from marlkit.smoothing import bounds
from oracles import RunningSum, sign


@pytest.mark.parametrize(
    ("chosen", "rival", "samples", "sigma", "alpha", "radii", "expected"),
    [
        (10_000, 0, 10_000, 0.1, 0.01, 1, 0.327426),
        (10_000, 0, 10_000, 0.1, 0.01, 200, 0.307314),
        (9000, 700, 10_000, 0.1, 0.01, 1, 0.133206),
        (5500, 4500, 10_000, 0.06, 0.01, 2, 0.005416),
        (4000, 2000, 10_000, 0.1, 0.01, 4, 0.025326),
        (5050, 4950, 10_000, 0.03, 0.01, 1, 0),
        (70, 20, 100, 0.25, 0.05, 1, 0.100230),
        (0, 100, 100, 0.25, 0.05, 1, 0),
    ],
)
def test_vectors(chosen, rival, samples, sigma, alpha, radii, expected):
    radius = bounds.ideal_radius(chosen, rival, samples, sigma, alpha / (2 * radii))
    assert radius == pytest.approx(expected, abs=5e-7)


def test_alpha_is_shared_by_the_agents_and_the_horizon():
    def always_first(features):
        return torch.tensor([1.0, 0, 0, 0, 0]).expand(len(features), 5)

    smoothed = SmoothedPolicy(always_first)
    assert smoothed.certify_step({"a": [0.0]}).radius == pytest.approx(0.327426, abs=5e-7)
    short = Scripted(dict.fromkeys("ab", (0, 2)), see=lambda *_: [0, 0], horizon=100)
    episode = SmoothedPolicy(lambda features: always_first(features)[:, :2]).certify(short)
    assert (episode.decisions, episode.beta) == (200, 0.01 / 200)
    assert episode.radius == pytest.approx(0.307314, abs=5e-7)


@given(st.integers(1, 10_000), st.floats(0, 1), st.floats(1e-9, 0.4))
def test_the_bounds_are_clopper_pearsons(samples, share, delta):
    count = round(share * samples)
    interval = stats.binomtest(count, samples).proportion_ci(1 - 2 * delta)
    ours = bounds.lower_bound(count, samples, delta), bounds.upper_bound(count, samples, delta)
    assert ours == pytest.approx(interval, abs=1e-7)


@pytest.mark.parametrize(("votes", "expected"), [(101, 0.385), (1001, 0.122), (1, 3.090)])
def test_vectors_of_the_deployed_vote(votes, expected):
    assert bounds.majority_margin(votes, 0.001) == pytest.approx(expected, abs=5e-4)


@given(st.integers(1, 3000), st.floats(1e-8, 0.4))
def test_at_the_margin_a_majority_is_missed_with_probability_beta(votes, beta):
    probability = stats.norm.cdf(bounds.majority_margin(votes, beta))
    assert stats.binom.cdf(votes // 2, votes, probability) == pytest.approx(beta, rel=1e-4)


def test_on_linear_policies_the_radius_passes_the_true_distance_at_most_at_rate_alpha():
    rng, alpha, runs = np.random.default_rng(0), 0.2, 600
    false = false_without_bounds = 0
    ratios = []
    for seed in range(runs):
        size = rng.integers(1, 8)
        normal, points = rng.normal(size=size), rng.normal(scale=0.1, size=(2, size))
        weights = torch.tensor(normal[:, None] * rng.uniform(0.1, 10), dtype=torch.float32)
        smoothed = SmoothedPolicy(
            lambda x, w=weights: sign(x @ w), 0.1, samples=400, votes=11, alpha=alpha, seed=seed
        )
        step = smoothed.certify_step(dict(zip("ab", points, strict=True)))
        signed = points @ normal / np.linalg.norm(normal)
        truth = {
            agent: max(0, distance if step.actions[agent] else -distance)
            for agent, distance in zip("ab", signed, strict=True)
        }
        false += any(step.radii[agent] > truth[agent] for agent in "ab")
        estimates = {a: 0.1 * stats.norm.ppf(step.counts[a][step.actions[a]] / 400) for a in "ab"}
        false_without_bounds += any(estimates[agent] > truth[agent] for agent in "ab")
        ratios += [step.radii[agent] / truth[agent] for agent in "ab" if truth[agent] > 0.05]
    assert 0 < false <= alpha * runs < false_without_bounds
    assert np.median(ratios) > 0.8


def test_a_third_action_limits_the_radius():
    def policy(features):
        x, y = features.T
        return torch.stack([(y < 0) * 1.0, (y >= 0) * 1.0, (x > 0.2) * 2.0], -1)

    # From y = 0.5 the second action is the only one near, and the third wins past x = 0.2.
    step = SmoothedPolicy(policy, 0.1, samples=100_000, seed=0).certify_step({"a": [0, 0.5]})
    assert step.actions == {"a": 1}
    assert 0.19 < step.radius <= 0.2


def test_the_deployed_vote_holds_at_its_own_radius_and_not_at_the_ideal_one():
    settings = {"sigma": 0.1, "samples": 100_000, "votes": 15, "beta": 0.05}
    step = SmoothedPolicy(sign, seed=0, **settings).certify_step({"a": [0.15]})

    def strays(radius):
        attacked = Scripted(
            {"a": (0, 1)}, see=lambda *_: [0.15 - radius, 0], reward=lambda *x: x[2]
        )
        return (
            1
            - marlkit.evaluate(SmoothedPolicy(sign, seed=1, **settings), attacked, 2000).mean_return
        )

    # The bound is nearly tight here, so the rate should be beta, give or take sampling error.
    assert 0.02 < strays(step.deployed_radius) <= stats.binom.ppf(0.99, 2000, 0.05) / 2000
    assert strays(step.radius) > 0.3


def fourth_step(policy, **settings):
    smoothed, memory = SmoothedPolicy(policy, 0.1, samples=200_000, seed=0, **settings), None
    for _ in range(3):
        _, memory = smoothed.act({"a": [0.05, 0]}, memory)
    return smoothed.certify_step({"a": [0.05, 0]}, memory)


def test_the_running_sum_has_a_tenth_over_its_history_and_half_that_a_step():
    step = fourth_step(RunningSum(9, declared=None))
    assert 0.098 < step.history_radius <= 0.1
    assert 0.049 < step.radius <= 0.05
    assert step.deployed_radius == 0
    assert "at each step so far" in step.statement


def test_control_one_memory_claims_more_and_says_that_it_trusts_the_memory():
    step = fourth_step(RunningSum(9, declared=None), scope="step")
    assert 0.19 < step.radius <= 0.2
    assert "memory" in step.trusted
    assert "at this step" in step.statement


def test_a_window_stops_the_budget_from_shrinking():
    assert 0.049 < fourth_step(RunningSum(2, declared=2)).radius <= 0.05


def test_a_window_that_is_too_short_is_refused():
    with pytest.raises(marlkit.MarlkitError, match="more than the 2 steps"):
        fourth_step(RunningSum(3, declared=2))


def test_an_episode_has_the_least_budget_of_its_steps():
    env = Scripted({"a": (0, 4)}, see=lambda agent, step: [[0.2, 0, 0, 0, 0][step], 0])
    episode = SmoothedPolicy(RunningSum(9, None), 0.1, samples=200_000, seed=0).certify(env)
    for number, step in enumerate(episode.steps, 1):
        assert 0.97 * 0.2 / number < step.radius <= 0.2 / number
    assert episode.radius == episode.steps[-1].radius
    assert episode.history_radius == pytest.approx(2 * episode.radius)


def test_voters_that_remember_a_close_vote_are_not_certified():
    """Winning a toss-up leaves their remembered noise leaning towards the winner."""

    def deployed(*values):
        env = Scripted({"a": (0, 2)}, see=lambda agent, step: [(*values, 0)[step], 0])
        steps = SmoothedPolicy(RunningSum(9, None), seed=0).certify(env).steps
        assert steps[1].radius > 0.1
        return steps[1].deployed_radius, steps[1].radius

    assert deployed(0, 0.3)[0] == 0
    after_a_clear_vote, ideal = deployed(0.2, 0.1)
    assert 0.1 < after_a_clear_vote < ideal - 0.004


def test_each_agents_copy_of_the_state_gets_its_own_noise_and_counts_in_the_norm():
    class ReadsState(marlkit.Policy):
        reads_state = True

        def forward(self, observation, memory):
            return sign(observation.features[..., :1] + observation.state[..., :1]), ()

    spec = marlkit.collect(sign, Scripted, episodes=1).spec
    smoothed = SmoothedPolicy(ReadsState(spec), 0.1, samples=200_000, seed=0)
    step = smoothed.certify_step(dict.fromkeys("ab", (0.1, 0)), state=[0.1, 0, 0, 0])
    assert 0.138 < step.radius <= 0.2 / 2**0.5
    assert step.counts["a"] != step.counts["b"]


def test_rounding_of_huge_observations_is_taken_off_the_radius():
    """In float32, 1e7 + 0.499 is 1e7. The action changes 0.002 further on."""
    smoothed = SmoothedPolicy(lambda x: sign(1e7 - x + 0.25), 0.1, seed=0)
    here, there = (smoothed.certify_step({"a": np.array([1e7 + x])}) for x in (0.499, 0.501))
    assert here.actions != there.actions
    assert here.radius == 0
