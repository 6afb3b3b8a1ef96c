"""The tree search against brute force. The paper's Algorithm 3 is the control."""

import itertools
import json
import math
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marlkit
from helpers import ALGORITHMS, Scripted
from marlkit import MarlkitError, SmoothedPolicy
from marlkit.smoothing import bounds, least_return, tree, widening
from oracles import (
    Game,
    RunningSum,
    forced_from_thirds,
    one_choice,
    opened_in_thirds,
    random_game,
    sign,
    third_action,
    thirds,
)

RADII = [0.0, 0.04, 0.1]


@pytest.fixture
def skip_env_checks(monkeypatch):
    """For tests that search hundreds of times in games whose snapshots are exact."""

    def skip_unseeded_state(team, seed):
        return SimpleNamespace(
            probe=lambda *_: None,
            compare_reset=lambda: False,
            forbid_use=lambda: nullcontext(lambda: team.reset(np.array([seed]))),
        )

    monkeypatch.setattr(least_return, "verify_snapshots", lambda *_: None)
    monkeypatch.setattr(least_return, "UnseededState", skip_unseeded_state)


def smoothed(policy, **settings):
    return SmoothedPolicy(policy, **{"sigma": 0.1, "samples": 2000, "seed": 0} | settings)


def truth(game, radius):
    return game.least_return(lambda seen: forced_from_thirds(seen[-1], radius, 0.1))


class Thirds(marlkit.Policy):
    """`thirds`, with a memory that stops nodes from merging, or without a word on what it reads."""

    def __init__(self, game, remembers):
        super().__init__(game.spec)
        self.remembers = remembers

    window = 1

    def initial_memory(self, episodes, agents):
        return (torch.zeros(episodes, agents),) * self.remembers

    def forward(self, observation, memory):
        return thirds(observation.features), memory


@pytest.mark.parametrize("seed", range(12))
def test_the_bound_is_sound_and_tight_with_or_without_merging_and_pruning(seed):
    game, unpruned = random_game(seed), random_game(seed, declares_floor=False)
    for policy, played in [
        (thirds, game),
        (thirds, unpruned),
        (Thirds(game, remembers=False), game),
        (Thirds(game, remembers=True), unpruned),
    ]:
        certificate = smoothed(policy).certify_return(played.face(), RADII)
        assert all(certificate.finished.values())
        for radius, bound in certificate.bounds.items():
            loosest = game.least_return(lambda x, r=radius: opened_in_thirds(x[-1], r + 0.04, 0.1))
            assert loosest <= bound <= truth(game, radius)
            assert certificate.witnesses[radius].replay(game.face()) == bound
            assert (certificate.deployed_bounds or certificate.bounds)[radius] <= bound


def test_merging_and_pruning_save_nodes():
    def nodes(policy, game):
        return smoothed(policy, samples=200).certify_return(game.face(), [0.15]).nodes

    game = random_game(0, horizon=4, declares_floor=False)
    game.seen[:] = 0
    assert 3 * nodes(thirds, game) < nodes(Thirds(game, remembers=True), game)
    game.rewards = abs(game.rewards)
    unpruned, game.least_reward = nodes(thirds, game), 0
    assert nodes(thirds, game) < unpruned


@pytest.mark.parametrize("limit", ["memory", "time"])
@pytest.mark.usefixtures("skip_env_checks")
def test_at_any_limit_the_bound_stays_below_the_truth(monkeypatch, limit):
    unfinished = informative = 0
    for seed, allowed in itertools.product(range(10), (1, 3, 9, 27)):
        if limit == "memory":
            monkeypatch.setattr(tree.Tree, "edge_bytes", 2**30 // allowed)
        else:
            ticks = itertools.count()
            is_up = property(lambda _, ticks=ticks, allowed=allowed: next(ticks) > 2 * allowed)
            monkeypatch.setattr(widening.Clock, "is_up", is_up)
        for floor in (True, False):
            game = random_game(seed, declares_floor=floor)
            found = smoothed(thirds, samples=500).certify_return(game.face(), RADII)
            for radius, bound in found.bounds.items():
                witness = found.witnesses[radius]
                assert bound <= truth(game, radius)
                assert witness is None or witness.replay(game.face()) == witness.episode_return
                if not found.finished[radius]:
                    assert math.isfinite(bound) == floor
                    unfinished += 1
                    informative += bound > -20
    assert unfinished > 50
    assert informative > 5


@pytest.mark.parametrize("memory_gib", [2, 0.001])
@pytest.mark.parametrize("window", [None, 2])
def test_a_policy_with_memory_is_attacked_at_every_step_that_it_remembers(window, memory_gib):
    """With little memory, the samples' memories are forgotten and must be replayed."""

    def least(game, radius):
        def forced(seen):
            recent = seen[-(window or 9) :]
            return {int(sum(recent) + side * radius * len(recent) > 0) for side in (-1, 1)}

        return game.least_return(forced)

    policy, sensitive = smoothed(RunningSum(window or 9, window), samples=20_000), 0
    for seed in range(8):
        game = random_game(seed, agents=1, actions=2, horizon=5)
        found = policy.certify_return(game.face(), RADII, memory_gib=memory_gib)
        assert found.deployed_bounds is None
        for radius, bound in found.bounds.items():
            assert least(game, radius + 0.02) <= bound <= least(game, radius)
        sensitive += found.bounds[0.1] < found.bounds[0]
    assert sensitive


def test_nodes_that_differ_in_the_previous_action_are_not_merged():
    class Repeats(marlkit.Policy):
        def forward(self, observation, memory):
            return sign(
                observation.features + 9 * (observation.previous_actions[..., None] == 1)
            ), ()

    # Both first actions lead to state 1, where only a previous action of 1 makes it choose 1.
    game = Game([[[0, 0]], [[-1, 0]]], [[0, 1], [0, -9]], [[1, 1], [-1, -1]], 2)
    assert smoothed(Repeats(game.spec)).certify_return(game.face(), [0.05]).bounds == {0.05: -8}

    class Boasts(Repeats):
        reactive = True

        def forward(self, observation, memory):
            return sign(observation.features + observation.step[..., None, None]), ()

    with pytest.raises(MarlkitError, match="`reactive`"):
        smoothed(Boasts(game.spec)).certify_return(game.face(), [0.05])


def test_a_late_loss_is_found_and_the_papers_pruning_misses_it():
    game = Game(
        [[[0, 0]], [[1, 0]], [[1, 0]]], [[2, 3], [-10, -10], [-2, -2]], [[1, 2]] + [[-1] * 2] * 2, 2
    )
    misses = misses_when_told = 0
    for seed in range(20):
        policy = smoothed(sign, seed=seed, samples=500)
        assert policy.certify_return(game.face(), [0.01]).bounds == {0.01: -8}
        misses += policy.certify_return(game.face(), method="paper").least_return > -8
        told = policy.certify_return(game.face(), method="paper", least_reward=-10)
        misses_when_told += told.least_return > -8
    assert misses > 6
    # Now and then, a tie passes for a majority, and only one action is followed.
    assert misses_when_told <= 2


def test_a_third_action_opens_in_time_and_the_paper_claims_too_much():
    game = Game([[[0, 0]]], [[1, 1.5, -5]], [[-1] * 3], 1)
    claims = []
    for seed in range(20):
        policy = smoothed(third_action, samples=10_000, seed=seed)
        assert policy.certify_return(game.face(), [0.09, 0.157]).bounds == {0.09: 1, 0.157: -5}
        claims.append(policy.certify_return(game.face(), method="paper"))
    false = [each for each in claims if each.radius > 0.157 and each.least_return > -5]
    assert len(false) > 5
    assert false[0].radius == pytest.approx(0.193, abs=0.005)
    assert (false[0].guarantee, "no guarantee" in false[0].statement) == (False, True)


@pytest.mark.usefixtures("skip_env_checks")
def test_just_past_the_true_radius_the_bound_fails_at_most_at_rate_alpha(monkeypatch):
    env, runs, alpha = one_choice([0.1, 0], [0, 1]).face(), 300, 0.6

    def failures():
        policies = (smoothed(sign, samples=300, alpha=alpha, seed=seed) for seed in range(runs))
        return sum(each.certify_return(env, [0.1001]).bounds[0.1001] for each in policies)

    assert 0 < failures() <= alpha * runs / 4
    for name in ("lower_bound", "upper_bound"):
        monkeypatch.setattr(f"marlkit.smoothing.gates.{name}", lambda count, size, _: count / size)
    assert failures() > alpha * runs / 2


def test_vectors_of_the_thresholds():
    thresholds = bounds.ideal_radius(9000, [700, 200, 100, 0], 10_000, 0.1, 0.001)
    assert thresholds == pytest.approx([0.132291, 0.159685, 0.172056, 0.221364], abs=5e-7)


@given(st.integers(1, 2000), st.floats(1e-12, 0.3))
def test_at_the_closing_margin_a_rival_matches_the_lead_rarely_enough(votes, chance):
    margin = np.array(bounds.closing_margin(votes, chance))
    assert bounds.stays_closed(margin + 1e-6, -margin - 1e-6, votes, chance)
    assert not bounds.stays_closed(margin - 1e-3, 1e-3 - margin, votes, chance)
    assert stats.binom.sf(math.ceil(votes / 2) - 1, votes, stats.norm.sf(margin)) <= chance


def test_the_deployed_bound_survives_an_attack_and_the_ideal_one_does_not():
    env, radii = one_choice([0.2, 0], [0, 1]).face(), np.arange(0.02, 0.2, 0.005)
    settings = {"samples": 100_000, "votes": 15, "beta": 0.01}
    found = smoothed(sign, **settings).certify_return(env, radii)

    def losses(kept):
        radius = max(radius for radius, bound in kept.items() if bound == 1)
        return 1 - marlkit.attack(smoothed(sign, **settings), env, radius, 500).mean_return

    assert losses(found.deployed_bounds) <= 0.01
    assert losses(found.bounds) > 0.1


def test_sampling_stops_early_where_the_choice_is_clear():
    def drawn(x):
        env = one_choice([x, 0], [0, 1]).face()
        return smoothed(sign, samples=100_000).certify_return(env, [0.1]).samples_drawn

    assert (drawn(1.0), drawn(0.1)) == (64, 100_000)


@given(st.integers(0, 10**6), st.integers(1, 40))
def test_joint_actions_are_the_first_of_all_combinations(seed, limit):
    is_open = np.random.default_rng(seed).random((3, 3, 3)) < 0.5
    every = [
        (node, joint[::-1])
        for node, agents in enumerate(is_open)
        for joint in itertools.product(*(np.flatnonzero(a).tolist() or [-1] for a in agents[::-1]))
    ]
    nodes, actions, exhausted = tree.joint_actions(is_open, limit)
    assert list(zip(nodes.tolist(), map(tuple, actions.tolist()), strict=True)) == every[:limit]
    assert exhausted == (every[limit][0] if len(every) > limit else 3)


def test_a_team_with_astronomically_many_joint_actions_gets_the_floor():
    indifferent = torch.nn.Linear(285, 36)
    found = smoothed(indifferent, samples=20, sigma=9).certify_return(
        "smac-sim/27m_vs_30m", [0.1], horizon=2, least_reward=-1, memory_gib=0.01
    )
    assert (found.bounds, found.finished) == ({0.1: -2}, {0.1: False})


def test_the_result_reads_well_and_a_witness_plays_in_pettingzoo(trained):
    env = marlkit.make_env("Switch2-v0", max_steps=6)
    found = smoothed(trained("mappo")).certify_return(env, np.array([0.1, 0.05]), seed=3)
    fields = json.loads(found.to_json(), parse_constant=pytest.fail)
    assert list(fields["bounds"]) == ["0.05", "0.1"]
    assert (found.bound_at(0.07), found.bound_at(0.11)) == (found.bounds[0.1], -math.inf)
    for words in (
        "ideal smoothed policy earns at least",
        "seed 3 only",
        "no step earns less than -0.2",
        "deployed vote of 1,001",
    ):
        assert words in found.statement
    env.reset(seed=3)
    earned = sum(sum(env.step(step)[1].values()) for step in found.witnesses[0.1].actions)
    assert (earned, env.agents) == (pytest.approx(found.bounds[0.1]), [])


@pytest.mark.parametrize(
    "name", ["Checkers-v0", "Switch4-v0", "TrafficJunction4-v0", "smac-sim/3m"]
)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_attack_takes_any_plugin_below_its_bound(trained, algorithm, name):
    short = {"scenario": {"limit": 5}} if "smac" in name else {"max_steps": 5}
    env = marlkit.make_env(name, **short)
    policy = smoothed(trained(algorithm, name), sigma=1e-5, samples=300, votes=101)
    found = policy.certify_return(env, [2e-6], seed=1)
    attacked = marlkit.attack(policy, env, 2e-6, 3, seed=1, iterations=3, same_start=True)
    assert found.finished[2e-6]
    assert -math.inf < (found.deployed_bounds or found.bounds)[2e-6] <= min(attacked.returns) + 1e-9


def balances(features):
    """A hand-made controller for CartPole, as action values."""
    return 5 + sign(features @ torch.tensor([[0.05], [0.3], [3.0], [1.0]]))


def test_on_a_third_party_environment_the_bound_is_at_least_crops():
    policy, radii = smoothed(balances, sigma=0.05), [0.01, 0.05, 0.1]
    ours, crop = (
        policy.certify_return("gymnasium/CartPole-v1", radii, horizon=10, method=method)
        for method in ("sound", "crop")
    )
    assert ours.bounds[0.01] == 10
    assert all(ours.bounds[radius] >= crop.bounds[radius] for radius in radii)
    assert ours.nodes < 2 * crop.nodes
    assert "CROP's smoothed policy" in crop.statement


def test_crop_is_sound_and_looser_on_a_known_policy():
    def radius(method, **limits):
        env, radii = one_choice([0.15, 0], [0, 1]).face(), np.arange(0.005, 0.2, 0.005)
        found = smoothed(sign, samples=10_000).certify_return(env, radii, method=method, **limits)
        return max(radius for radius, bound in found.bounds.items() if bound == 1)

    # The scaled means are 0.5 ± 0.15/2, and Hoeffding's interval is 0.022.
    expected = 0.1 * stats.norm.ppf(0.575 - 0.022)
    assert expected - 0.005 < radius("crop", value_limits=np.float32([-1, 1])) <= expected
    assert 0.135 < radius("sound") <= 0.15


class Forgetful(Game):
    def restore(self, snapshots):
        return super().restore(snapshots * [0, 1])


class RarelyWrong(Game):
    """It goes wrong only in batches larger than any that verification plays."""

    def step(self, actions, copies):
        frame = super().step(actions, copies)
        frame.rewards[:] -= len(copies) > 4
        return frame


def test_mistakes_are_named(trained):
    game, policy = random_game(1), smoothed(thirds)
    tables = game.seen, game.rewards, game.leads_to, 4
    endless = Scripted({"a": (0, 5)}, see=lambda *_: [1, 0])
    overdue = Scripted({"a": (0, 5)}, see=lambda *_: [1, 0])
    overdue.max_cycles = 2
    for misuse, message in [
        (lambda: policy.certify_return(game.face(), [0.3]), r"takes at least 6,789 samples"),
        (lambda: policy.certify_return(game.face(), [30]), "takes over 100,000,000 samples"),
        (lambda: policy.certify_return(game.face(), [-1]), "radii"),
        (lambda: policy.certify_return(game.face(), [math.nan]), "radii"),
        (lambda: policy.certify_return(game.face(), []), "radii"),
        (lambda: policy.certify_return(game.face(), method="crap"), "Did you mean 'crop'"),
        (lambda: policy.certify_return(game.face(), [1], method="paper"), "its own radius"),
        (lambda: policy.certify_return(game.face(), least_reward=0), "below the declared"),
        (lambda: policy.certify_return(Forgetful(*tables).face()), "snapshot"),
        (lambda: policy.certify_return(RarelyWrong(*tables).face()), "does not replay"),
        (lambda: smoothed(thirds, scope="step").certify_return(game.face()), "do not chain"),
        (lambda: smoothed(lambda x: thirds(x).log()).certify_return(game.face()), "NaN"),
        (lambda: smoothed(sign).certify_return(endless), "Give a horizon"),
        (lambda: smoothed(sign).certify_return(overdue), "past the declared time limit"),
        (lambda: smoothed(trained("mappo")).certify_return("Switch2-v0", method="crop"), "logits"),
    ]:
        with pytest.raises(MarlkitError, match=message):
            misuse()


def test_dropout_is_off_in_every_method():
    env, network = random_game(2, actions=2).face(), torch.nn.Dropout(0.5)
    for ask in [
        lambda policy: policy.certify_return(env, RADII),
        lambda policy: policy.certify_return(env, RADII, method="crop"),
        lambda policy: policy.certify_return(env, method="paper"),
        lambda policy: policy.certify(env, method="paper"),
        lambda policy: policy.certify(env, radius=0.05),
        lambda policy: policy.certify_expected_return(env, episodes=20),
        lambda policy: marlkit.attack(policy, env, 0.1, 3),
    ]:
        assert ask(smoothed(network, votes=9)) == ask(smoothed(torch.nn.Identity(), votes=9))
        assert network.training
