"""Small pure functions, against numbers worked out by hand and against libraries."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

import marlkit
from helpers import batch_of
from marlkit import NO_ACTION, Ending
from marlkit.core.actions import count_greedy_actions
from marlkit.core.episodes import Episode
from marlkit.core.normals import LANES, box_muller, sfc64, standard_normal


def episode(rewards, ending):
    rows = len(rewards) + 1
    features, masks = np.zeros((rows, 1, 1), np.float32), np.ones((rows, 1, 2), bool)
    actions = np.arange(len(rewards))[:, None] % 2
    return Episode(features, masks, features[:, 0], actions, np.array(rewards, float), ending)


@pytest.mark.parametrize(
    ("ending", "lam", "expected"),
    [
        (Ending.TERMINATED, 1.0, [2, 2]),
        (Ending.TERMINATED, 0.0, [11, 2]),
        (Ending.TRUNCATED, 1.0, [12, 22]),
        (Ending.TRUNCATED, 0.5, [11.5, 22]),
        (Ending.TRUNCATED_UNSEEN, 1.0, [11]),
    ],
)
def test_lambda_returns(ending, lam, expected):
    # A longer episode beside it adds padding, whose values must not leak in.
    batch = batch_of([episode([1, 2], ending), episode([0] * 4, Ending.TERMINATED)])
    values = torch.tensor([10.0, 20, 40, 999, 999]).expand(2, -1)
    returns = marlkit.lambda_returns(batch, values, gamma=0.5, lam=lam)
    assert returns[0][batch.played[0]].tolist() == expected


def test_a_batch_shifts_the_previous_actions_and_reward():
    batch = batch_of([episode([5, 6], Ending.TRUNCATED)])
    assert batch.actions.flatten().tolist() == [0, 1, NO_ACTION]
    assert batch.observation.previous_actions.flatten().tolist() == [NO_ACTION, 0, 1]
    assert batch.observation.previous_reward.flatten().tolist() == [0, 5, 6]
    assert batch.single_steps().rewards.tolist() == [[5], [6]]


def test_a_batch_clears_what_stands_in_an_absent_slot():
    clean = episode([1], Ending.TRUNCATED)
    dirty = replace(clean, features=clean.features + 7, masks=np.array([[[1, 1]], [[0, 0]]], bool))
    assert batch_of([dirty]).observation.features.flatten().tolist() == [7, 0]


@given(
    arrays(np.float32, (6, 3, 4), elements=st.floats(allow_nan=False, width=32)),
    arrays(bool, (3, 4)),
)
def test_every_way_of_choosing_is_legal_whatever_the_scores(scores, mask):
    masks, rng = np.tile(mask, (6, 1, 1)), np.random.default_rng(0)
    greedy = marlkit.greedy_actions(scores, masks)
    for index in np.ndindex(greedy.shape):
        legal = np.flatnonzero(masks[index])
        assert greedy[index] == (legal[scores[index][legal].argmax()] if len(legal) else NO_ACTION)
    for actions in (
        marlkit.sampled_actions(scores, masks, rng),
        marlkit.epsilon_greedy_actions(scores, masks, rng, 0.5),
    ):
        chosen = actions[..., None] == np.arange(4)
        np.testing.assert_array_equal((chosen & masks).any(-1), masks.any(-1))
    counted = (greedy[..., None] == np.arange(4)).sum(0)
    np.testing.assert_array_equal(count(scores, mask), counted)


def count(scores, masks):
    return count_greedy_actions(torch.from_numpy(scores), torch.from_numpy(masks))


def test_nan_is_refused_only_on_a_legal_action():
    scores = np.array([[0, np.nan, 1]])
    assert marlkit.greedy_actions(scores, np.array([[True, False, True]])) == 2
    for choose, masks in ((marlkit.greedy_actions, (1, 3)), (count, 3)):
        with pytest.raises(marlkit.MarlkitError, match="NaN"):
            choose(scores, np.ones(masks, bool))


def test_sampling_and_exploring_have_the_right_frequencies():
    scores, masks = np.tile([0.0, 9, 1, 2], (50_000, 1)), np.tile([1, 0, 1, 1], (50_000, 1)) > 0
    rng = np.random.default_rng(0)
    sampled = np.bincount(marlkit.sampled_actions(scores, masks, rng))[[0, 2, 3]]
    explored = np.bincount(marlkit.epsilon_greedy_actions(scores, masks, rng, 0.3))[[0, 2, 3]]
    assert stats.chisquare(sampled, 50_000 * special.softmax([0, 1, 2])).pvalue > 0.01
    assert stats.chisquare(explored, [5000, 5000, 40_000]).pvalue > 0.01


def test_log_softmax_leaves_out_illegal_actions():
    mask = torch.tensor([[True, False, True], [False, False, False]])
    result = marlkit.legal_log_softmax(torch.tensor([[1.0, 50, 1], [1, 2, 3]]), mask)
    assert result[0].exp().tolist() == pytest.approx([0.5, 0, 0.5])
    assert result.isfinite().all()


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5).filter(any))
def test_running_moments_equal_those_of_all_the_data(sizes):
    data = 3 * torch.randn(sum(sizes), 2, generator=torch.Generator().manual_seed(0)) + 100
    moments = marlkit.RunningMoments(2)
    for part in data.split(sizes):
        moments.update(part)
    torch.testing.assert_close(moments.mean, data.mean(0))
    torch.testing.assert_close(moments.variance, data.var(0, correction=0), rtol=1e-3, atol=1e-3)


def test_each_lane_of_the_generator_is_numpys_sfc64():
    states = np.random.default_rng(0).bit_generator.random_raw((3, LANES))
    words = np.empty((50, LANES), np.uint64)
    sfc64(states, words)
    reference = np.random.SFC64()
    for lane in range(LANES):
        start = np.append(states[:, lane], np.uint64(0))
        reference.state = reference.state | {"state": {"state": start}}
        np.testing.assert_array_equal(words[:, lane], reference.random_raw(50))


def test_the_polynomials_give_box_muller():
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 100_000), dtype=np.int32)
    words[:, :4] = [0, -(2**31), 1, 2**30], [0, 2**31 - 1, -(2**31), 2**30]
    radius = np.sqrt(-2 * np.log(((words[0] & 0x7FFFFFFF) + 0.5) / 2**31))
    radius[words[0] < 0] *= -1
    angle = words[1] * np.pi / 2**32
    box_muller(words[0], words[1])
    expected = [radius * np.cos(angle), radius * np.sin(angle)]
    np.testing.assert_allclose(words.view(np.float32), expected, atol=2e-5)


def test_the_noise_is_standard_normal_and_uncorrelated():
    noise = standard_normal(2_000_000, np.random.default_rng(0)).astype(np.float64)
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert stats.kstest(noise * 1.01, "norm").pvalue < 0.01
    assert (
        stats.binomtest(int((abs(noise) > 4).sum()), len(noise), 2 * stats.norm.sf(4)).pvalue > 0.01
    )
    for series in (noise, noise**2 - 1):
        spectrum = abs(np.fft.rfft(series, 2 * len(series))) ** 2
        correlations = np.fft.irfft(spectrum)[: len(series)]
        assert abs(correlations[1:] / correlations[0]).max() < 6 / len(series) ** 0.5


@given(st.integers(0, 999))
def test_returns_equal_a_plain_recursion_whatever_the_unused_values_are(seed):
    rng = np.random.default_rng(seed)
    lengths, ends = rng.integers(0, 12, 4), rng.random(4) < 0.5
    played = np.arange(12) < lengths[:, None]
    terminal = (np.arange(12) == lengths[:, None] - 1) & ends[:, None]
    rewards, values, lams = rng.random((3, 4, 12), np.float32)
    values[np.arange(12) > (lengths - ends)[:, None]] = -np.inf
    expected = values.copy()
    for row, t in reversed(np.argwhere(played)):
        lam, following = lams[row, t + 1], (values[row, t + 1], expected[row, t + 1])
        future = 0 if terminal[row, t] else np.dot((1 - lam, lam), following)
        expected[row, t] = rewards[row, t] + 0.9 * future
    batch = marlkit.Batch(None, None, None, *map(torch.tensor, (rewards, played, terminal)), {})
    found = marlkit.lambda_returns(batch, torch.tensor(values), 0.9, torch.tensor(lams))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
