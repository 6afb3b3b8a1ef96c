"""The implementation meets what the proofs assume, or the certificate is refused."""

import json
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import marlkit
from helpers import Scripted, play
from marlkit import AgentSpec, MarlkitError, Part, SmoothedPolicy, TeamSpec
from marlkit.core.identity import compute_policy_checksum
from marlkit.core.noise import compute_grid_spacing
from marlkit.smoothing import audit, bank, bounds, importance
from oracles import RunningSum, sign

SMALL = {"samples": 200, "votes": 11, "seed": 0}


def record_noisy_inputs(value, sigma, count):
    rows = []

    def record_rows(features):
        rows.append(features.numpy().astype(np.float64))
        return features

    observation = {"observation": np.full(2, value), "action_mask": [1, 1]}
    SmoothedPolicy(record_rows, sigma, votes=count, seed=0).act({"a": observation})
    return np.concatenate(rows)


@given(st.floats(-1e4, 1e4), st.floats(1e-12, 1e12))
def test_noisy_inputs_lie_on_grid_that_depends_on_sigma_alone(value, sigma):
    spacing = compute_grid_spacing(sigma)
    assert sigma / 512 < spacing <= sigma / 256
    assert not (record_noisy_inputs(value, sigma, 50) % spacing).any()


def test_rounded_noise_is_gaussian_around_unrounded_input():
    value = 0.3 + compute_grid_spacing(0.1) / 3
    inputs = record_noisy_inputs(value, 0.1, 50_000).ravel()
    assert stats.kstest(inputs, stats.norm(value, 0.1).cdf).pvalue > 0.01


def test_low_order_bits_do_not_reveal_clean_input(monkeypatch):
    """Float32 noise below -2 is a multiple of 2**-22, so it keeps the input's bit for 2**-23."""

    def detect_low_bits(features):
        is_odd = (features < -0.6) & (features.double() * 2**22 % 1 != 0)
        return sign(is_odd.any(-1, keepdim=True).float() - 0.5)

    def is_certificate_false():
        smoothed = SmoothedPolicy(detect_low_bits, 1.0, **SMALL)
        certificate = smoothed.certify_step({"a": np.full(512, 1.5)})
        actions, _ = smoothed.act({"a": np.full(512, 1.5 + 2**-23)})
        return certificate.deployed_radius > 1e-5 and actions != certificate.actions

    assert not is_certificate_false()
    monkeypatch.setattr(bank, "compute_grid_spacing", lambda sigma: None)
    assert is_certificate_false()


class TeammateReader(marlkit.Policy):
    """Agent 0 reads agent `source`, through a small term beside a constant for each action."""

    def __init__(self, agent_count, source, offsets):
        agents = [AgentSpec(f"a{i}", (Part((1,)),), len(offsets)) for i in range(agent_count)]
        super().__init__(TeamSpec(tuple(agents), 0))
        self.source, self.offsets = source, torch.tensor(offsets)

    def forward(self, observation, memory):
        inputs = observation.features.clone()
        inputs[:, :, 0] = observation.features[:, :, self.source]
        return self.offsets + 0.01 * inputs.mul(10).tanh() * torch.eye(len(self.offsets))[0], ()

    def certify(self):
        observations = dict.fromkeys(self.task.names, (0.05,))
        return SmoothedPolicy(self, **SMALL).certify_step(observations)


@given(
    st.sampled_from([2, 5, 17, 40, 260]),
    st.integers(0),
    st.floats(-2e4, 2e4),
    st.sampled_from([0, 1, 3]),
)
def test_reading_a_teammate_is_refused_at_any_score_offset(agent_count, draw, offset, bad_actions):
    offsets = [offset, offset, *[offset - 1e6] * bad_actions]
    assert TeammateReader(agent_count, 0, offsets).certify().radius >= 0
    with pytest.raises(MarlkitError, match="teammates"):
        TeammateReader(agent_count, 1 + draw % (agent_count - 1), offsets).certify()


class OffsetRunningSum(RunningSum):
    def forward(self, observation, memory):
        scores, memory = super().forward(observation, memory)
        return 1000 + 0.01 * scores.mul(10).tanh(), memory


def test_undeclared_memory_is_refused_at_large_score_offset():
    observations = {"a": [0.05, 0]}
    assert SmoothedPolicy(OffsetRunningSum(2, 2), **SMALL).certify_step(observations).radius > 0
    with pytest.raises(MarlkitError, match="more than the 2 steps"):
        SmoothedPolicy(OffsetRunningSum(3, 2), **SMALL).certify_step(observations)


@pytest.mark.parametrize("offset", [0, 100, 10_000])
def test_agree_allows_rounding_and_rejects_changed_actions(offset):
    scores = 0.01 * torch.randn(40, 1, 1, 3, generator=torch.Generator().manual_seed(0))
    legal, shifted = np.ones(scores.shape, np.bool_), scores + offset
    assert audit.agree(shifted, shifted.nextafter(shifted + 1), legal)
    assert not audit.agree(shifted, scores.flip(0) + offset, legal)


@given(st.integers(1, 600))
def test_agent_groups_separate_every_pair_in_few_rows(agent_count):
    groups = audit.build_agent_groups(agent_count).astype(float)
    assert (groups.T @ (1 - groups) + np.eye(agent_count)).all()
    assert len(groups) <= min(agent_count + 2, 35)


def test_importance_of_large_team_takes_no_joint_values():
    actions = np.zeros((1, importance.MAX_AGENTS + 1), np.int64)
    votes = np.ones((*actions.shape, 2), np.int64)
    assert (importance.importance(pytest.fail, actions, votes) == 1).all()


def score_first_feature(features):
    return sign(features - 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observed": {"a": spaces.MultiDiscrete([3, 3])}}, "categorical observations"),
        ({"chosen": {"a": spaces.Discrete(2, start=-1)}}, "actions"),
        ({"chosen": {"a": spaces.MultiDiscrete([2, 1])}}, "actions"),
    ],
)
def test_function_needs_env_where_act_would_encode_differently(options, message):
    env = Scripted({"a": (0, 2)}, see=lambda *_: np.array([0, 2]), horizon=2, **options)
    env.state = lambda: None
    unbound = SmoothedPolicy(score_first_feature, **SMALL)
    for certify in (unbound.certify, unbound.certify_return, unbound.certify_expected_return):
        with pytest.raises(MarlkitError, match=f"{message} differently.*env=env"):
            certify(env)
    bound = SmoothedPolicy(score_first_feature, **SMALL, env=env)
    certified = [step.actions["a"] for step in bound.certify(env).steps]
    np.testing.assert_equal([step["a"] for step in play(env, bound.act)[1]], np.array(certified))


def test_policy_needs_env_where_its_task_has_other_categories_or_agent_order():
    def make_env(sizes, agents="ab"):
        observed = dict.fromkeys(agents, spaces.MultiDiscrete(sizes))
        return Scripted(dict.fromkeys(agents, (0, 2)), observed, see=lambda *_: np.array([1, 2]))

    policy = marlkit.train("vdn", make_env([3, 3]), steps=4, width=8)
    for env, message in [(make_env([2, 4]), "categorical"), (make_env([3, 3], "ba"), "order")]:
        with pytest.raises(MarlkitError, match=message):
            SmoothedPolicy(policy, **SMALL).certify(env)
        env.state, bound = lambda: None, SmoothedPolicy(policy, **SMALL, env=env)
        assert play(env, bound.act)[1] == [step.actions for step in bound.certify(env).steps]


def test_act_reads_masks_of_other_libraries():
    smoothed = SmoothedPolicy(sign, **SMALL)
    assert smoothed.act({"a": {"obs": [9.0], "mask": [1, 0]}})[0] == {"a": 0}
    infos = {"avail_actions": [[1, 0], [1, 1]]}
    assert smoothed.act({"a": [9.0], "b": [9.0]}, infos=infos)[0] == {"a": 0, "b": 1}


class AbortingEnv(Scripted):
    """A complete episode returns -3. One with an even seed is aborted at its first step."""

    def __init__(self):
        super().__init__({"a": (0, 3)}, reward=lambda *_: -1.0, least_reward=-2.0, horizon=3)

    def reset(self, seed=None, options=None):
        self.limit = None if seed % 2 else 1
        return super().reset(seed, options)

    def step(self, actions):
        *results, _ = super().step(actions)
        return *results, {"a": {"aborted": self.steps == self.limit}}


def test_aborted_episodes_count_as_min_return():
    smoothed = SmoothedPolicy(sign, votes=1, seed=0)
    certificate = smoothed.certify_expected_return(AbortingEnv, [0], episodes=400)
    aborted = certificate.aborted_episodes
    assert 160 < aborted < 240
    returns = [-6] * aborted + [-3] * (400 - aborted)
    assert certificate.bounds[0] == pytest.approx(bounds.mean_return_bound(returns, -6, 0.005, 0))
    assert f"{aborted} were aborted" in certificate.statement


def test_aborted_episode_has_no_episode_certificate():
    smoothed = SmoothedPolicy(sign, **SMALL)
    assert smoothed.certify(AbortingEnv, seed=1).episode_return == -3
    for method in ("sound", "paper"):
        with pytest.raises(MarlkitError, match="aborted the episode of seed=2 at step 1"):
            smoothed.certify(AbortingEnv, seed=2, method=method)


PROBABILITIES = st.one_of(st.floats(0.01, 30).map(lambda x: 10**-x), st.just(1 - 1e-16))


@settings(max_examples=300)
@given(st.integers(1, 10**8), st.floats(0, 1), st.integers(1, 10**6), PROBABILITIES, st.booleans())
def test_bounds_are_never_nan(samples, fraction, votes, probability, is_shared):
    count, delta = round(fraction * samples), probability / (1e15 if is_shared else 1)
    values = [
        bounds.ideal_radius(count, samples - count, samples, 0.1, delta),
        bounds.deployed_radius(count, samples, 0.1, delta, votes, delta),
        bounds.closing_margin(votes, delta),
        bounds.win_rate_bound(count, samples, delta, 1e24),
        bounds.mean_return_bound([1e308] * 3, -1e308, delta, 0),
    ]
    assert not np.isnan(values).any()


@settings(max_examples=12)
@given(PROBABILITIES, PROBABILITIES, st.sampled_from([1e-12, 0.1, 1e11]), st.integers(1, 12))
def test_certificates_at_extreme_settings_are_strict_json(alpha, beta, sigma, votes):
    smoothed = SmoothedPolicy(sign, sigma, 150, votes, alpha, 0, beta=beta)
    env = Scripted(see=lambda *_: [0.1, 0], least_reward=0.0, horizon=2)
    for certificate in (
        smoothed.certify(env),
        smoothed.certify(env, radius=0),
        smoothed.certify_expected_return(env, episodes=2),
    ):
        assert json.loads(certificate.to_json(), parse_constant=pytest.fail)["sigma"] == sigma


@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_probability_below_limit_is_refused(name):
    with pytest.raises(MarlkitError, match=f"{name}=1e-300"):
        SmoothedPolicy(sign, **{name: 1e-300})


def test_statement_gives_samples_needed_for_any_radius():
    def certify(samples):
        return SmoothedPolicy(sign, samples=samples, alpha=0.001).certify_step({"a": [9.0]})

    needed = math.ceil(math.log2(2 / 0.001))
    assert f"at least {needed} samples" in certify(needed - 1).statement
    assert certify(needed - 1).radius == 0 < certify(needed).radius


def test_statement_names_shared_radius_and_hidden_noise(trained):
    env = marlkit.make_env("Switch2-v0", max_steps=2)
    phrases = "copy of the state, which share one radius", "does not observe past noise"
    for options, expected in [({"net": "gru", "state": True}, True), ({"net": "mlp"}, False)]:
        smoothed = SmoothedPolicy(trained("mappo", **options), 1e-5, **SMALL)
        for certificate in (smoothed.certify(env), smoothed.certify_return(env, [1e-6])):
            assert [phrase in certificate.statement for phrase in phrases] == [expected] * 2


@pytest.mark.parametrize("sigma", [[0.1, 0.2], [0.1], np.ones(3), {"a": 0.1}])
def test_sigma_for_each_feature_is_refused(sigma):
    with pytest.raises(MarlkitError, match="for each feature or agent is not supported"):
        SmoothedPolicy(sign, sigma)


def test_module_that_returns_hidden_state_is_refused():
    with pytest.raises(MarlkitError, match=r"returned a tuple.*marlkit\.Policy"):
        SmoothedPolicy(nn.GRU(2, 2)).act({"a": [0.0, 0.0]})


def test_results_record_checksums_of_policy_and_env(trained, tmp_path):
    trained("vdn").save(tmp_path / "policy")
    smoothed, env = SmoothedPolicy(trained("vdn"), **SMALL), "Switch2-v0(max_steps=2)"
    results = [
        smoothed.certify(env),
        smoothed.certify(env, method="paper"),
        smoothed.certify_return(env, [0.01]),
        smoothed.certify_expected_return(env, episodes=2),
        marlkit.attack(smoothed, env, 0.1, 1, iterations=1),
        marlkit.attack(trained("vdn"), env, 0.1, 1, iterations=1),
    ]
    ((policy_checksum, env_checksum),) = {(r.policy_checksum, r.env_checksum) for r in results}
    assert policy_checksum == compute_policy_checksum(marlkit.load_policy(tmp_path / "policy"))
    other = SmoothedPolicy(trained("qmix"), **SMALL).certify("Switch2-v0(max_steps=3)")
    assert len({policy_checksum, other.policy_checksum, env_checksum, other.env_checksum}) == 4
    assert compute_policy_checksum(sign) is None
