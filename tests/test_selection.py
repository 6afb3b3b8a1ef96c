"""Agent importance and selection. The paper's Algorithm 2 is the control."""

import numpy as np
import pytest
import torch
from scipy import stats

import marlkit
from helpers import Scripted
from marlkit import SmoothedPolicy
from marlkit.smoothing import paper_rules, selection
from marlkit.testing import PayoffProbe
from oracles import Game, sign


@pytest.mark.parametrize(
    ("counts", "sigma", "alpha", "p", "goodman"),
    [
        ([10_000, 0, 0, 0, 0], 0.1, 0.01, 0, 0.310418),
        ([9000, 700, 200, 100, 0], 0.1, 0.01, 0, 0.132247),
        ([5500, 4500, 0, 0, 0], 0.06, 0.01, 7.75532e-24, 0.005208),
        ([4000, 2000, 2000, 1000, 1000], 0.1, 0.01, 5.84237e-150, 0.025240),
        ([5050, 4950, 0, 0, 0], 0.03, 0.01, 0.161087, 0),
        ([70, 20, 10], 0.25, 0.05, 5.68178e-08, 0.087549),
    ],
)
def test_vectors_of_p_values_and_goodmans_radius(counts, sigma, alpha, p, goodman):
    assert selection.p_values(counts[0], counts[1]) == pytest.approx(p, rel=1e-5, abs=1e-300)
    radius = paper_rules.goodman_radius(np.array(counts[::-1]), sigma, alpha)
    assert radius == pytest.approx(goodman, abs=5e-7)


@pytest.mark.parametrize(
    ("p", "weights", "expected"),
    [
        ([0.001, 0.02, 0.04, 0.3], [1, 1, 1, 1], [0, 1]),
        ([0.001, 0.02, 0.04, 0.3], [0.4, 0.4, 2.8, 0.4], [0, 2]),
        ([0.02, 0.03, 0.035, 0.04], [1, 1, 1, 1], [0, 1, 2, 3]),
    ],
)
def test_vectors_of_the_selection(p, weights, expected):
    assert (
        np.flatnonzero(selection.select(np.array(p), np.array(weights), 0.05)).tolist() == expected
    )


@pytest.mark.parametrize("importance", [[0.0, 0, 0], [0, 1e-9, 5e-9], [3e9, 0, 0]])
def test_weights_are_positive_with_a_mean_of_one(importance):
    weights = selection.weights_from(np.array(importance))
    assert (weights.mean(), weights.min() > 0) == (pytest.approx(1), True)
    assert (np.argsort(weights) == np.argsort(importance)).all()


@pytest.mark.parametrize("radius", [None, 0.01])
def test_the_false_discovery_rate_is_held_and_the_papers_is_not(monkeypatch, radius):
    """Agents a and b are tied, and c is not. Little rests on what a does."""
    monkeypatch.setattr("marlkit.smoothing.importance.verify_snapshots", lambda *_: None)
    rewards = np.indices((2, 2, 2)).T @ [1.0, 1.0, 0.001]
    env = Game([[[0, 0], [0, 0], [0.1, 0]]], [rewards], np.full((1, 2, 2, 2), -1), 1).face()
    ours, papers, alpha = [], [], 0.2
    for seed in range(200):
        policy = SmoothedPolicy(sign, samples=300, votes=21, alpha=alpha, seed=seed)
        ours.append(policy.certify(env, radius=radius).steps[0].selected)
        papers.append(policy.certify(env, method="paper").steps[0].selected)

    def rate(selections):
        return np.mean([len({*each} - {"c"}) / max(len(each), 1) for each in selections])

    assert np.mean(["c" in each for each in ours]) > 0.9
    assert 0 < rate(ours) <= alpha < 0.5 <= rate(papers)


class Valued(marlkit.Policy):
    """Its joint value counts agent b ten times."""

    value_reads_state = False

    def forward(self, observation, memory):
        return sign(observation.features), ()

    def joint_value(self, scores, actions, states):
        return marlkit.take(scores, actions) @ torch.tensor([1.0, 10.0])


def test_importance_from_the_policys_own_value_is_comas_advantage():
    env = Scripted(dict.fromkeys("ab", (0, 1)), see=lambda *_: [0.1, 0])
    policy = SmoothedPolicy(Valued(marlkit.collect(sign, env, 1).spec), votes=100_000, seed=0)
    lost = 0.2 * stats.norm.sf(1)
    for step in (policy.certify_step(env.reset()[0]), policy.certify(env).steps[0]):
        assert step.importance == pytest.approx({"a": lost, "b": 10 * lost}, rel=0.03)
        assert (step.selected, step.selected_radius) == (("a", "b"), step.radius)


def test_importance_looks_ahead_through_a_snapshot_or_else_is_equal():
    def policy(features):
        return sign(features + 0.1)

    smoothed = SmoothedPolicy(policy, votes=100_000, seed=0)
    (step,) = smoothed.certify(PayoffProbe).steps
    assert step.importance == pytest.approx(dict.fromkeys("ab", 7 * stats.norm.sf(1)), rel=0.03)
    env = PayoffProbe()
    env.metadata["snapshots"] = False
    assert smoothed.certify(env).steps[0].importance == {"a": 1, "b": 1}
    assert smoothed.certify_step(env.reset()[0]).importance == {"a": 1, "b": 1}


def test_a_critic_values_what_follows_the_step():
    class KnowsTheEnd(marlkit.Critic):
        def forward(self, states, step):
            return 5 * states[..., 0]

    class Shown(Game):
        def _show(self, copies):
            frame = super()._show(copies)
            frame.states[:] = self.places[copies]
            return frame

    game = Shown([[[0.1, 0]]] * 3, [[0, 1]] * 3, [[1, 2], [-1, -1], [-1, -1]], 2)
    policy = marlkit.Policy(game.spec)
    policy.forward = lambda observation, memory: (sign(observation.features), ())
    policy.critic = KnowsTheEnd(2, marlkit.NetworkConfig())
    steps = SmoothedPolicy(policy, votes=100_000, seed=0).certify(game.face()).steps
    importance = [step.importance["a"] / stats.norm.sf(1) for step in steps]
    assert importance == pytest.approx([6, 1], rel=0.03)


@pytest.mark.parametrize("algorithm", ["vdn", "qmix", "mappo", "madt"])
def test_every_plugin_weighs_its_agents(trained, algorithm):
    env = marlkit.make_env("Switch2-v0", max_steps=5)
    policy = SmoothedPolicy(trained(algorithm), sigma=1, samples=50, votes=50, seed=0)
    steps = policy.certify(env).steps
    assert all(0 <= value != 1 for step in steps for value in step.importance.values())
    first = policy.certify_step(env.reset()[0], state=env.state())
    if algorithm in ("vdn", "qmix"):
        assert first.importance == pytest.approx(steps[0].importance, abs=1e-6)


def test_a_tied_agent_is_left_out_of_the_selection_but_not_of_the_radius():
    step = SmoothedPolicy(sign, seed=0).certify_step({"a": [0.0], "b": [0.2]})
    assert (step.selected, step.radius) == (("b",), 0)
    assert step.selected_radius == step.radii["b"] > 0.18


def test_the_papers_first_algorithm_counts_joint_actions():
    env = Scripted(dict.fromkeys("ab", (0, 1)), see=lambda *_: [0.1, 0])
    episode = SmoothedPolicy(sign, samples=200_000, seed=0).certify(env, method="paper")
    (step,), p = episode.steps, stats.norm.cdf(1)
    joint = 0.05 * (stats.norm.ppf(p * p) - stats.norm.ppf(p * (1 - p)))
    assert joint - 0.003 < step.joint_radius < joint
    assert 0.097 < step.radii["a"] < 0.1
    assert "no guarantee" in episode.statement
