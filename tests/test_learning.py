"""Each algorithm learns each skill, and a control without the skill does not."""

import functools

import pytest
import torch

import marlkit
from helpers import ALGORITHMS, NETS, Scripted, batch_of, indifferent
from marlkit.testing import (
    CoordinationProbe,
    DeathProbe,
    MaskProbe,
    MemoryProbe,
    PayoffProbe,
    TimeoutProbe,
)


def learn(algorithm, probe, **options):
    quick = {"steps": 2400, "round_steps": 200, "gamma": 0.9, "width": 32}
    if algorithm in ("vdn", "qmix"):
        quick |= {"batch_steps": 128, "replay_ratio": 12}
    return marlkit.train(algorithm, probe, **quick | options)


def earned(policy, probe):
    return marlkit.evaluate(policy, probe, episodes=200, seed=1).mean_return


@pytest.mark.parametrize("probe", [MaskProbe, DeathProbe, CoordinationProbe, TimeoutProbe])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_solves_every_probe(algorithm, probe):
    # With a narrow shared network, QMIX ends in a local optimum there for most seeds.
    needs_width = (algorithm, probe) == ("qmix", CoordinationProbe)
    options = {"net": "mlp", "width": 128} if needs_width else {}
    assert earned(learn(algorithm, probe, **options), probe) == probe.best_return


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_only_networks_with_memory_remember(algorithm, net):
    policy = learn(algorithm, MemoryProbe, net=net)
    assert earned(policy, MemoryProbe) == (pytest.approx(0.5, abs=0.1) if net == "mlp" else 1)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_agents_with_their_own_weights_coordinate(algorithm):
    policy = learn(algorithm, CoordinationProbe, shared=False)
    assert earned(policy, CoordinationProbe) == 1


@pytest.mark.parametrize("probe", [MaskProbe, DeathProbe, CoordinationProbe])
def test_control_an_untrained_policy_fails(probe):
    assert earned(learn("mappo", probe, steps=4, lr=1e-12), probe) < 0.9


@pytest.mark.parametrize("algorithm", ["vdn", "mappo"])
def test_control_a_time_out_taken_for_a_termination_changes_the_policy(algorithm):
    class Mislabelled(TimeoutProbe):
        def step(self, actions):
            observations, rewards, terminations, truncations, infos = super().step(actions)
            ended = {agent: terminations[agent] or truncations[agent] for agent in rewards}
            return observations, rewards, ended, dict.fromkeys(rewards, False), infos

    assert earned(learn(algorithm, Mislabelled), TimeoutProbe) >= 4


@pytest.mark.parametrize("algorithm", ["vdn", "mappo"])
def test_control_without_later_rewards_the_dying_agent_is_selfish(algorithm):
    assert earned(learn(algorithm, DeathProbe, gamma=0), DeathProbe) == 0.25


def first_value(policy, env):
    batch = batch_of(marlkit.collect(policy, env, episodes=1, greedy=True))
    with torch.no_grad():
        if policy.stochastic:
            return policy.values(batch)[0, 0].item()
        scores = policy.scores(batch.observation)
        return policy.joint_value(scores, batch.actions, batch.states)[0, 0].item()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_value_of_one_a_step_passes_the_time_limit(algorithm):
    env = functools.partial(Scripted, {"a": (0, 99)}, see=lambda *_: [0, 0], limit=4)
    options = {} if algorithm == "madt" else {"net": "mlp"}
    assert first_value(learn(algorithm, env, steps=4000, **options), env) == pytest.approx(
        10, abs=0.5
    )


@pytest.mark.parametrize("algorithm", ["vdn", "mappo"])
def test_credit_passes_a_step_in_which_nobody_acts(algorithm):
    env = functools.partial(
        Scripted,
        {"a": (0, 3)},
        see=lambda agent, step: [step, 0],
        mask=lambda env, agent: torch.full([2], env.steps != 1).numpy(),
        reward=lambda agent, step, action: float(step == 3),
    )
    assert first_value(learn(algorithm, env), env) == pytest.approx(0.81, abs=0.05)


@pytest.mark.parametrize(("algorithm", "error"), [("qmix", 0), ("vdn", 1.5)])
def test_qmix_fits_a_monotonic_payoff_that_vdn_cannot(algorithm, error):
    """The best sum of two parts misses every entry of the payoff by (0 − 1 − 1 + 8) / 4."""
    policy = learn(algorithm, PayoffProbe, epsilon_end=1, steps=4000)
    batch = batch_of(marlkit.collect(policy, PayoffProbe, episodes=64, epsilon=1))
    with torch.no_grad():
        values = policy.joint_value(policy.scores(batch.observation), batch.actions, batch.states)
    assert len(batch.actions[:, 0].unique(dim=0)) == 4
    assert (values - batch.rewards)[:, 0].abs().tolist() == pytest.approx([error] * 64, abs=0.25)


@pytest.fixture(scope="module")
def demonstrations():
    return marlkit.collect(learn("vdn", MemoryProbe), MemoryProbe, 300, epsilon=0.2)


@pytest.mark.parametrize("net", NETS)
def test_pretraining_imitates_and_its_critic_fits_the_recorded_returns(demonstrations, net):
    policy = marlkit.pretrain("madt", demonstrations, net=net, updates=200, width=32, gamma=0.5)
    assert earned(policy, MemoryProbe) == (pytest.approx(0.5, abs=0.1) if net == "mlp" else 1)
    expected = 0.25 * demonstrations.mean_return
    assert first_value(policy, MemoryProbe) == pytest.approx(expected, abs=0.02)


def test_pretraining_spends_no_probability_on_illegal_actions():
    data = marlkit.collect(indifferent(4), MaskProbe, episodes=2000, epsilon=1)
    policy, batch = marlkit.pretrain("madt", data, updates=60, width=16), batch_of(data)
    mask = batch.observation.mask[:, 0].float()
    learned = policy.log_probabilities(batch)[:, 0].exp()
    torch.testing.assert_close(learned, mask / mask.sum(-1, keepdim=True), atol=0.05, rtol=0)


def test_finetuning_keeps_a_good_policy_and_improves_a_poor_one(demonstrations):
    good = marlkit.pretrain("madt", demonstrations, updates=100, width=32)
    assert earned(marlkit.finetune(good, MemoryProbe, steps=600, round_steps=200), MemoryProbe) == 1
    selfish = marlkit.collect(
        lambda features: -features[:, :2], DeathProbe, episodes=200, epsilon=0.3
    )
    poor = marlkit.pretrain("madt", selfish, updates=60, width=32)
    better = marlkit.finetune(poor, DeathProbe, steps=9000, round_steps=300)
    assert (earned(poor, DeathProbe), earned(better, DeathProbe)) == (0.25, 1)


def test_one_model_learns_two_tasks_of_different_sizes(demonstrations):
    teacher = learn("vdn", CoordinationProbe)
    other = marlkit.collect(teacher, CoordinationProbe, episodes=300)
    policy = marlkit.pretrain("madt", [demonstrations, other], updates=200, width=32)
    assert earned(policy, MemoryProbe) == earned(policy, CoordinationProbe) == 1


def test_noise_in_pretraining_enlarges_the_radius():
    data = marlkit.collect(learn("vdn", CoordinationProbe), CoordinationProbe, 300)
    plain, noisy = (
        marlkit.SmoothedPolicy(
            marlkit.pretrain("madt", data, net="mlp", updates=200, noise=noise), 0.3, seed=0
        ).certify(CoordinationProbe)
        for noise in (0, 0.3)
    )
    assert noisy.radius > plain.radius


def test_mappo_reaches_59_on_checkers():
    policy = marlkit.train("mappo", "Checkers-v0", steps=150_000)
    assert earned(policy, "Checkers-v0") >= 59
