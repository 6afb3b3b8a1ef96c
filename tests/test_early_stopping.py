"""Certifying a preset radius. Peeking at fixed-sample bounds is the control."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from helpers import Scripted
from marlkit import MarlkitError, SmoothedPolicy
from marlkit.smoothing import bounds
from oracles import RunningSum, sign


@pytest.mark.parametrize(("margin", "needed"), [(0.5, 20), (1, 42), (2, 317)])
def test_vectors(margin, needed):
    before, at = (bounds.log_evidence(n, n, margin) for n in (needed - 1, needed))
    assert before < math.log(200) <= at


@given(st.integers(1, 60), st.floats(0.5, 1), st.floats(0, 2))
def test_the_evidence_is_the_mixture_of_likelihood_ratios(samples, share, margin):
    hits, p = round(share * samples), stats.norm.cdf(margin)
    mixture, _ = integrate.quad(
        lambda q: (q / p) ** hits * ((1 - q) / (1 - p)) ** (samples - hits) / (1 - p), p, 1
    )
    assert math.exp(bounds.log_evidence(hits, samples, margin)) == pytest.approx(mixture, rel=1e-5)


def test_it_is_valid_at_any_stopping_time_and_peeking_is_not():
    runs, delta, margin, sizes = 500, 0.1, 0.5, np.arange(1, 401)
    hits = (np.random.default_rng(0).random((runs, 400)) < stats.norm.cdf(margin)).cumsum(1)
    stops = (bounds.log_evidence(hits, sizes, margin) >= -math.log(delta)).any(1)
    peeks = (bounds.lower_bound(hits, sizes, delta) >= stats.norm.cdf(margin)).any(1)
    assert 0 < stops.mean() <= delta < peeks.mean() / 2


def showing(*values):
    return Scripted({"a": (0, len(values))}, see=lambda _, step: [(*values, 0)[step], 0])


def test_only_the_doubtful_steps_take_every_sample():
    episode = SmoothedPolicy(sign, seed=0).certify(showing(1.0, 0.16, 0.05, -1.0), radius=0.1)
    used = [sum(step.counts["a"]) for step in episode.steps]
    assert used[0] == used[3] == 64 <= used[1] < 2000 < used[2] == 10_000
    assert [step.radius for step in episode.steps[:2]] == [0.1, 0.1]
    assert 0.045 < episode.radius <= 0.05
    assert 0.08 < episode.steps[0].deployed_radius < 0.09


def test_a_preset_radius_past_the_truth_is_proved_at_most_at_rate_alpha():
    policies = (SmoothedPolicy(sign, 0.1, 1000, 9, alpha=0.3, seed=seed) for seed in range(200))
    env = showing(0.1)
    env.metadata["snapshots"] = False
    false = sum(policy.certify(env, radius=0.1001).radius > 0.1 for policy in policies)
    assert 0 < false <= 0.3 * 200


@pytest.mark.parametrize(("radius", "proved"), [(0.04, True), (0.052, False)])
def test_with_memory_the_radius_must_hold_over_the_history(radius, proved):
    policy = SmoothedPolicy(RunningSum(9, None), samples=50_000, seed=0)
    episode = policy.certify(showing(0.2, 0, 0, 0), radius=radius)
    assert (episode.radius == radius) == proved
    assert 0.04 <= episode.radius <= 0.05
    assert episode.steps[0].radius == radius


def test_too_few_samples_are_refused_with_the_number_that_is_enough():
    with pytest.raises(MarlkitError, match="takes at least 248 samples, and there are 247"):
        SmoothedPolicy(sign, samples=247).certify(showing(9), radius=0.2)
    assert SmoothedPolicy(sign, samples=248).certify(showing(9), radius=0.2).radius >= 0.2
    with pytest.raises(MarlkitError, match="over 4 remembered steps"):
        SmoothedPolicy(RunningSum(9, None)).certify(showing(9, 9, 9, 9), radius=0.2)
