"""Attacks, on policies whose weakest direction is known."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marlkit
from helpers import NETS, Scripted
from marlkit import MarlkitError, SmoothedPolicy, attack
from oracles import RunningSum, sign

NORMAL = torch.nn.functional.normalize(torch.arange(1.0, 21), dim=0)


def linear(features):
    return sign(features @ NORMAL[:, None])


def distant(steps=1, distances=(0.1, 0.1)):
    """Each agent earns 1 a step unless it is pushed across the boundary of `linear`."""
    seen = dict(zip("ab", np.outer(distances, NORMAL), strict=True))
    return Scripted(
        dict.fromkeys("ab", (0, steps)),
        dict.fromkeys("ab", spaces.Box(-1, 1, (20,))),
        see=lambda agent, step: seen[agent],
        reward=lambda agent, step, action: action,
    )


@pytest.mark.parametrize(
    "policy",
    [
        linear,
        lambda features: 1e-12 * linear(features),
        lambda features: (100 * linear(features)).softmax(-1),
        SmoothedPolicy(linear, 0.02, seed=0),
    ],
)
def test_pgd_crosses_the_boundary_just_past_its_distance_and_random_noise_does_not(policy):
    assert attack(policy, distant, 0.095).mean_return == 2
    assert attack(policy, distant, 0.105).mean_return == 0
    assert attack(policy, distant, 0.105, method="random").mean_return == 2
    assert 0.5 < attack(policy, distant, 10, 50, method="random").mean_return < 1.5


def test_averaging_over_the_noise_finds_what_a_flat_gradient_hides():
    def flat_nearby(features):
        return sign(0.01 - (0.02 - features @ NORMAL[:, None]).relu())

    assert attack(flat_nearby, distant, 0.15).mean_return == 2
    assert attack(SmoothedPolicy(flat_nearby, 0.1, seed=0), distant, 0.15).mean_return == 0


def test_only_the_chosen_agents_are_attacked():
    assert attack(linear, distant, 0.2, agents=["b"]).mean_return == 1
    assert attack(linear, distant, 0.2, agents="a").agents == ("a",)


def test_a_total_budget_buys_the_cheapest_changes_until_it_runs_out():
    def earned(budget, **limits):
        return attack(
            linear, distant(4, (0.1, 0.4)), episodes=1, budget=budget, **limits
        ).mean_return

    assert [earned(budget) for budget in (0.09, 0.12, 0.16, 0.23)] == [8, 7, 6, 4]
    assert earned(9, radius=0.2) == 4


def test_a_policy_with_memory_is_pushed_a_little_at_each_step():
    def env():
        return Scripted({"a": (0, 4)}, see=lambda _, t: [0.2 * (t == 0), 0], reward=lambda *x: x[2])

    for policy in (RunningSum(9, None), SmoothedPolicy(RunningSum(9, None), 0.01, seed=0)):
        assert [attack(policy, env, radius, 2).mean_return for radius in (0.045, 0.055)] == [4, 3]


@pytest.mark.parametrize("method", ["pgd", "random"])
def test_perturbations_keep_to_the_radius_and_off_padding_and_absent_agents(method):
    norms = []

    class Spy(marlkit.Policy):
        reads_state = True

        def forward(self, observation, memory):
            read = torch.cat([observation.features, observation.state], -1)
            assert not observation.features[:, :, 0, 1:].any()
            assert not read[~observation.present].any()
            norms.append(float(read.detach().norm(dim=-1).max()))
            return sign(1 + read.sum(-1, keepdim=True)), ()

    def env():
        sizes = {"a": 1, "b": 2}
        observed = {"a": spaces.Box(0, 1, (1,))}
        return Scripted({"a": (0, 3), "b": (1, 2)}, observed, see=lambda a, _: [0] * sizes[a])

    attack(Spy(marlkit.collect(sign, env, 1).spec), env, 0.3, 2, method=method)
    assert 0.2999 < max(norms) <= 0.3


@pytest.mark.parametrize("net", NETS)
def test_every_network_can_be_attacked_and_is_left_as_it_was(trained, net):
    env, policy = marlkit.make_env("Switch2-v0", max_steps=8), trained("qmix", net=net)
    for victim in (policy, SmoothedPolicy(policy, votes=9, seed=0)):
        unharmed = attack(victim, env, 0, 3, iterations=2, draws=4)
        assert unharmed.returns == marlkit.evaluate(victim, env, 3).returns
    assert all(parameter.grad is None for parameter in policy.parameters())


def test_mistakes_are_named():
    for misuse, message in [
        (lambda: attack(linear, distant), "needs a radius"),
        (lambda: attack(linear, distant, -1), "radius"),
        (lambda: attack(linear, distant, 1, method="pdg"), "Did you mean 'pgd'"),
        (lambda: attack(linear, distant, 1, agents=["c"]), "Unknown agent 'c'"),
        (lambda: attack(linear, distant, budget=1, method="random"), "no budget"),
        (lambda: attack(lambda x: linear(x) > 0, distant, 1), "no gradient"),
        (lambda: attack(lambda x: linear(x).numpy(), distant, 1), "requires grad"),
    ]:
        with pytest.raises(MarlkitError, match=message):
            misuse()
