"""MADT's tokens, its preset and its ways of fine-tuning."""

import functools
import json

import pytest
import torch

import marlkit
from helpers import Scripted, batch_of, indifferent, play
from marlkit import MarlkitError, SmoothedPolicy, legal_log_softmax
from marlkit.testing import MaskProbe

# Three steps that look alike, and action 1 pays 1.
tally = functools.partial(
    Scripted, {"a": (0, 3)}, see=lambda *_: [0, 0], reward=lambda *x: x[2] + 0.0
)
QUICK = {"updates": 150, "batch_steps": 192, "width": 16, "layers": 1, "lr": 0.01}


class Stateless:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return (lambda: None) if name == "state" else getattr(self.env, name)


@functools.cache
def conditioned():
    data = marlkit.collect(indifferent(2), tally, 300, epsilon=1)
    return data, marlkit.pretrain("madt", data, return_to_go=True, held_out=0.2, **QUICK)


def test_the_return_to_go_earns_what_is_asked_from_random_data(tmp_path):
    data, policy = conditioned()
    policy.save(tmp_path / "policy")
    policy = marlkit.load_policy(tmp_path / "policy")
    assert marlkit.evaluate(policy, tally).mean_return == data.returns.max() == 3
    for target in range(4):
        policy.return_to_go.aim_at(target)
        assert marlkit.evaluate(policy, tally).mean_return == target
        assert play(Stateless(tally()), policy.act)[0] == target
    control = marlkit.pretrain("madt", data, held_out=0.2, **QUICK)
    assert control.report.held_out_accuracy < 0.62 < conditioned()[1].report.held_out_accuracy


@pytest.mark.parametrize("scope", ["history", "step"])
def test_the_return_to_go_counts_down_under_smoothing_too(scope):
    policy = marlkit.finetune(conditioned()[1], tally, steps=1, lr=1e-9)
    policy.return_to_go.aim_at(2)
    smoothed = SmoothedPolicy(policy, 1e-3, samples=200, votes=11, seed=0, scope=scope)
    assert smoothed.certify(tally).episode_return == 2
    assert play(Stateless(tally()), smoothed.act)[0] == 2
    observations = tally().reset(seed=0)[0]
    for player in (policy, smoothed):
        with pytest.raises(MarlkitError, match="reward="):
            player.act(observations, player.act(observations)[1])


@pytest.mark.parametrize(("method", "improves"), [("ppo", 1), ("reinforce", 1), ("supervised", 0)])
def test_only_a_policy_gradient_improves_on_the_data(method, improves):
    data = marlkit.collect(indifferent(4), MaskProbe, 300, epsilon=1)
    policy = marlkit.pretrain("madt", data, **QUICK | {"updates": 20})
    options = {"steps": 2000, "round_steps": 200, "lr": 5e-3, "warmup": 0, "epochs": 2}
    tuned = marlkit.finetune(policy, MaskProbe, method=method, **options)
    earned = marlkit.evaluate(tuned, MaskProbe, 400, greedy=False).mean_return
    assert earned > 0.9 if improves else earned < 0.55
    same_critic = torch.equal(tuned.critic.tower.head.weight, policy.critic.tower.head.weight)
    assert same_critic == (method == "reinforce")


def test_the_first_round_of_fine_tuning_keeps_the_policy():
    """The data is of a narrower world, so new statistics would move every input."""

    def world(spread):
        def see(agent, step):
            return (spread * torch.randn(2)).numpy()

        return functools.partial(Scripted, see=see)

    torch.manual_seed(0)
    data = marlkit.collect(torch.nn.Identity(), world(1), 20, greedy=True)
    policy, batch = marlkit.pretrain("madt", data, updates=60), batch_of(data)

    def drift(**options):
        tuned = marlkit.finetune(policy, world(20), steps=1000, round_steps=1000, **options)
        with torch.no_grad():
            old, new = (
                legal_log_softmax(p.scores(batch.observation), batch.observation.mask)
                for p in (policy, tuned)
            )
        return (old.exp() * (old - new)).sum(-1)[batch.acted].mean().item()

    assert 10 * drift() < drift(warmup=0, rescale=True)
    assert drift() < 0.01


def test_the_papers_preset_gives_way_to_options(tmp_path):
    data = marlkit.collect(indifferent(2), tally, 9, epsilon=1)
    policy = marlkit.pretrain("madt", data, preset="paper", layers=3, updates=1)
    assert (policy.config.width, policy.config.layers, policy.config.context) == (32, 3, 1)
    marlkit.finetune(policy, tally, preset="paper", steps=1, out=tmp_path)
    options = json.loads((tmp_path / "settings.json").read_text())["options"]
    assert (options["epochs"], options["entropy"], options["layers"]) == (10, 0.01, 3)
    with pytest.raises(MarlkitError, match="paper"):
        marlkit.pretrain("madt", data, preset="papr")
    with pytest.raises(MarlkitError, match="no presets"):
        marlkit.pretrain("bc", data, preset="paper")
