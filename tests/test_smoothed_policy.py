"""How `SmoothedPolicy` behaves, apart from the size of its radii."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import marlkit
from helpers import ALGORITHMS, NETS, Scripted, play
from marlkit import MarlkitError, SmoothedPolicy
from marlkit.smoothing import bank, smoothed
from marlkit.smoothing.terms import shown

SEEN = {"a": np.array([0.1, 0.0]), "b": np.array([0.0, 0.1])}


def small(policy, **settings):
    return SmoothedPolicy(policy, **{"samples": 60, "votes": 9, "seed": 0} | settings)


@pytest.fixture
def env():
    return marlkit.make_env("Switch2-v0", max_steps=12)


@pytest.mark.parametrize("scope", ["history", "step"])
@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_act_certify_step_certify_and_evaluate_all_agree(
    trained, env, monkeypatch, algorithm, net, scope
):
    monkeypatch.setattr(bank, "CHUNK_BYTES", 50_000 if net != "transformer" else 400_000)
    policy, steps = small(trained(algorithm, net=net), scope=scope), []

    def certify_every_third(observations, memory, **rest):
        if memory is not None and memory.step % 3:
            return policy.act(observations, memory, **rest)
        steps.append(policy.certify_step(observations, memory, **rest))
        return steps[-1].actions, steps[-1].memory

    total, actions = play(env, certify_every_third)
    episode = policy.certify(env)
    assert actions == [step.actions for step in episode.steps]
    assert [step.counts for step in steps] == [step.counts for step in episode.steps[::3]]
    assert total == pytest.approx(episode.episode_return)
    recorded = marlkit.collect(policy, env, episodes=3, greedy=True)
    assert recorded[0].actions.tolist() == [list(each.values()) for each in actions]
    assert ("earns" in episode.statement) <= (scope == "history" or net == "mlp")


def test_replaying_the_samples_equals_keeping_their_memories(trained, env, monkeypatch):
    def third_step():
        policy, memory = small(trained("vdn"), sigma=0.5), None
        for _ in range(3):
            step = policy.certify_step(env.reset()[0], memory)
            memory = step.memory
        return step

    kept = third_step()
    monkeypatch.setattr(smoothed, "KEPT_SAMPLE_BYTES", 0)
    replayed = third_step()
    assert (len(kept.memory.inner.samples), len(replayed.memory.inner.samples)) == (1, 0)
    assert kept == replayed


def test_only_the_latest_certificate_holds_samples_and_an_earlier_one_still_serves(trained, env):
    policy, seen = small(trained("vdn"), sigma=0.5), env.reset()[0]
    first = policy.certify_step(seen)
    second = policy.certify_step(seen, first.memory)
    assert [len(each.memory.inner.samples) for each in (first, second)] == [0, 1]
    assert policy.certify_step(seen, first.memory) == second


def test_a_tiny_sigma_plays_the_policy_itself(trained, env):
    policy = trained("madt")
    assert play(env, small(policy, sigma=1e-7).act) == play(env, policy.act)


def test_a_replay_of_the_window_alone_gives_the_whole_episodes_counts(trained, monkeypatch):
    policy = trained("madt", context=3)
    player, env = SmoothedPolicy(policy, 0.5, 300, 3, seed=0), marlkit.make_env("Switch2-v0")
    whole = player.certify(env).steps
    monkeypatch.setattr(smoothed, "KEPT_SAMPLE_BYTES", 0)

    def counts_step_by_step():
        (observations, _), memory = env.reset(seed=0), None
        for _ in range(9):
            found = player.certify_step(observations, memory)
            observations, memory = env.step(found.actions)[0], found.memory
            yield found.counts

    assert policy.replay_steps == 5
    assert list(counts_step_by_step()) == [step.counts for step in whole[:9]]
    monkeypatch.setattr(type(policy), "replay_steps", 2)
    assert list(counts_step_by_step()) != [step.counts for step in whole[:9]]


def test_every_bank_chunk_step_agent_and_episode_gets_other_noise(monkeypatch):
    monkeypatch.setattr(bank, "CHUNK_BYTES", 10_000)
    rows = []

    def spy(features):
        rows.extend(map(tuple, features.tolist()))
        return features[:, :2]

    # Four features, so that two rows are unlikely to round to one point of the grid.
    env = Scripted(observed=dict.fromkeys("ab", spaces.Box(0, 1, (4,))), see=lambda *_: [0] * 4)
    marlkit.evaluate(small(spy), env, episodes=2)
    assert len(set(rows)) == len(rows) == 2 * 3 * 2 * 9
    voters = set(rows)
    rows.clear()
    small(spy).certify(env)
    samples = rows[-3 * 2 * 60 :]
    assert len(set(samples) - voters) == len(samples)


def test_noise_is_fresh_without_a_seed_whatever_the_global_generators_do():
    def counts(seed):
        torch.manual_seed(0)
        np.random.seed(0)
        return str(SmoothedPolicy(nn.Identity(), seed=seed).certify_step(SEEN).counts)

    assert len({counts(None) for _ in range(4)}) > 2
    assert counts(1) == counts(1) != counts(1 + 2**32)


def test_no_noise_lands_on_padding_or_on_absent_agents():
    class Strict(marlkit.Policy):
        def forward(self, observation, memory):
            assert not observation.features[:, :, 0, 1:].any()
            assert not observation.features[~observation.present].any()
            return observation.features, ()

    env = Scripted({"a": (0, 3), "b": (1, 2)}, {"a": spaces.Box(0, 1, (1,))})
    with marlkit.open_env(env) as (team, _):
        steps = small(Strict(team.spec)).certify(env).steps
    assert [list(step.radii) for step in steps] == [["a"], ["a", "b"], ["a"]]


def test_masks_are_obeyed_and_a_forced_action_has_an_infinite_radius():
    observations = {"a": {"observation": [9.0, 0, 0.1], "action_mask": [0, 1, 1]}, "b": [9.0, 0, 0]}
    step = small(nn.Identity()).certify_step(observations, infos={"b": {"action_mask": [0, 1, 0]}})
    assert (step.counts["a"][0], step.actions["b"]) == (0, 1)
    assert step.radii["b"] == step.deployed_radii["b"] == math.inf
    assert step.radius == step.radii["a"] < math.inf
    assert json.loads(step.to_json(), parse_constant=pytest.fail)["radii"]["b"] == "Infinity"


@pytest.mark.parametrize(
    "scorer",
    [
        lambda features: features.numpy(),
        lambda features: features.mul_(2),
        lambda features: features.double() * 1e-12 + 1,
        lambda features: features > features.flip(-1),
        nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(2)),
        nn.BatchNorm1d(2).double(),
    ],
)
def test_plain_policies_that_rank_actions_alike_get_the_same_certificate(scorer):
    assert small(scorer).certify_step(SEEN) == small(nn.Identity()).certify_step(SEEN)
    assert getattr(scorer, "training", True)


class Crooked(marlkit.Policy):
    def __init__(self, score):
        super().__init__(marlkit.collect(nn.Identity(), Scripted, episodes=1).spec)
        self.score = score

    def initial_memory(self, episodes, agents):
        return (torch.zeros(episodes, agents, 2000),)

    def forward(self, observation, memory):
        return self.score(observation.features, memory[0])


def gossips(features, memory):
    """Hears its teammate one step late."""
    scores = []
    for step in features.unbind(1):
        scores.append(step + memory[..., :2])
        memory = step.flip(1).repeat(1, 1, 1000)
    return torch.stack(scores, 1), (memory,)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Crooked(lambda x, m: (x + 0.01 * x.flip(2), (m,))), "teammates"),
        (lambda: Crooked(gossips), "teammates"),
        (lambda: Crooked(lambda x, m: (x + x.flip(1), (m,))), "sequence differently"),
        (lambda: Crooked(lambda x, m: (x, (m, m))), "memory must keep the shapes"),
        (lambda: lambda x: x - x.mean(0), "other rows"),
        (lambda: lambda x: nn.functional.dropout(x), "dropout"),
        (lambda: lambda x: x.log(), "NaN"),
        (lambda: lambda x: torch.eye(2)[x[:, 0].long()], "failed to score .* out of bounds"),
        (lambda: lambda x: x.sum(), r"\[rows, actions\]"),
        (lambda: nn.Linear(2, 3), "gives 3 scores, and agent 'a' has 2 actions"),
        (lambda: nn.Linear(5, 2), "failed to score the 2 features"),
    ],
)
def test_a_policy_that_breaks_an_assumption_is_refused(make, message):
    with pytest.raises(MarlkitError, match=message):
        small(make()).certify(Scripted)


def test_mixing_the_rows_of_a_batch_is_refused_in_a_team_of_one():
    with pytest.raises(MarlkitError, match="other rows"):
        small(nn.BatchNorm1d(2, track_running_stats=False)).certify_step(
            {"a": {"observation": [0.1, 0], "action_mask": [1, 1]}}
        )


def test_certify_step_notices_what_arrives_through_memory():
    policy = small(Crooked(gossips))
    memory = policy.certify_step(SEEN).memory
    with pytest.raises(MarlkitError, match="teammates"):
        policy.certify_step(SEEN, memory)


@pytest.mark.parametrize(
    "setting",
    [
        {"sigma": 0},
        {"sigma": math.nan},
        {"sigma": math.inf},
        {"alpha": 1},
        {"beta": 0},
        {"samples": 0},
        {"samples": 10**12},
        {"votes": 2.5},
        {"seed": -1},
        {"scope": "episode"},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(MarlkitError, match=next(iter(setting))):
        SmoothedPolicy(nn.Identity(), **setting)


def test_misuse_is_named(trained, env):
    observations, _ = env.reset()
    policy = trained("madt")
    for misuse, message in [
        (lambda: SmoothedPolicy("runs/qmix"), "load_policy"),
        (lambda: SmoothedPolicy(small(policy)), "smoothed already"),
        (lambda: small(policy).act(np.zeros(2)), "dict from agent"),
        (lambda: small(policy).act({"agent_7": [0, 0]}), "Unknown agent"),
        (lambda: small(policy).act(observations, policy.act(observations)[1]), "another policy's"),
        (lambda: policy.act(observations, small(policy).act(observations)[1]), "another policy's"),
        (lambda: small(policy, votes=10**6).act(observations), "Use fewer votes"),
        (lambda: small(nn.Identity()).act({"a": [np.nan, 0]}), "agent 'a' at step 0 .* NaN"),
    ]:
        with pytest.raises(MarlkitError, match=message):
            misuse()


def test_the_statement_gives_the_terms_and_rounds_radii_down():
    step = SmoothedPolicy(nn.Identity(), 0.05, seed=7).certify_step(SEEN)
    for words in (
        "ideal smoothed policy",
        f"ℓ2 norm below {shown(step.radius)}; the deployed vote of 1,001",
        f"below {shown(step.deployed_radius)}, except with probability 0.02",
        "σ=0.05, 10,000 samples, α=0.01, noise seed 7",
        "trusting action masks",
    ):
        assert words in step.statement
    assert shown(0.123499) == "0.1234"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_memory_does_not_grow_with_the_samples():
    """All at once, the memories of these samples would take 2.4 GB."""
    program = """
import resource, marlkit
env = marlkit.make_env("Switch2-v0", max_steps=2)
policy = marlkit.train("madt", env, steps=8)
for samples in (2000, 80_000):
    smoothed = marlkit.SmoothedPolicy(policy, samples=samples, votes=5)
    smoothed.certify(env)
    smoothed.certify_step(env.reset()[0])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    few, many = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert many - few < 200_000
