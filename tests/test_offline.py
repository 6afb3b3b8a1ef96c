"""The offline baselines. Cloning is the control that cannot improve on its data."""

import functools
import json

import numpy as np
import pytest
import torch

import marlkit
from helpers import NETS, Scripted, batch_of, indifferent, same_weights
from marlkit import MarlkitError, SmoothedPolicy
from marlkit.testing import MaskProbe, MemoryProbe
from oracles import Game

VALUE_LEARNERS = ["bcq", "cql", "icq"]
BASELINES = ["bc", *VALUE_LEARNERS]
QUICK = {"updates": 200, "batch_steps": 128, "width": 32}


def crossroads():
    """Two steps. Each agent earns 1 for playing 1 in the first, and 1 for playing 0 in the second.

    Action 2, which the data lacks, costs 5.
    """
    first, second = (np.add.outer(pays, pays) for pays in ([0.0, 1, -5], [1.0, 0, -5]))
    leads_to = [np.full((3, 3), 1), np.full((3, 3), -1)]
    game = Game([[[1, 0]] * 2, [[0, 1]] * 2], [first, second], leads_to, 2)
    game.max_copies = 256
    return game.face()


def always(action):
    return lambda features: torch.eye(3)[action].expand(len(features), 3)


@functools.cache
def mixed():
    """No episode earns more than half the best, and the commonest choice at each step is wrong."""

    def never_right(features):
        return torch.nn.functional.pad(features, (0, 1))

    parts = [
        marlkit.collect(policy, crossroads, episodes, greedy=True)
        for policy, episodes in [(always(0), 30), (always(1), 30), (never_right, 20)]
    ]
    return marlkit.Dataset(parts[0].spec, [shard for part in parts for shard in part.shards])


@pytest.mark.parametrize("algorithm", BASELINES)
def test_the_value_learners_stitch_the_best_halves_together_and_cloning_does_not(algorithm):
    assert mixed().returns.max() == 2
    policy = marlkit.pretrain(algorithm, mixed(), previous_action=False, **QUICK)
    assert marlkit.evaluate(policy, crossroads, 1).mean_return == (0 if algorithm == "bc" else 4)


@pytest.mark.parametrize(
    ("algorithm", "unconstrained"), [("bcq", {"threshold": 0}), ("cql", {"conservatism": 0})]
)
def test_an_action_that_the_data_lacks_is_avoided_only_under_the_constraint(
    algorithm, unconstrained
):
    """Every recorded action loses, so an untried one's value of about 0 looks best."""
    env = functools.partial(Scripted, {"a": (0, 2)}, reward=lambda *x: -1.0 - 9 * x[2])
    data = marlkit.collect(indifferent(2), env, 50, greedy=True)
    returns = [
        marlkit.evaluate(marlkit.pretrain(algorithm, data, **QUICK | options), env).mean_return
        for options in ({}, unconstrained)
    ]
    assert returns[0] == -2 > returns[1]


@pytest.mark.parametrize("algorithm", VALUE_LEARNERS)
def test_the_value_of_one_a_step_passes_the_time_limit(algorithm):
    env = functools.partial(Scripted, {"a": (0, 99)}, see=lambda *_: [0, 0], limit=4)
    data = marlkit.collect(indifferent(2), env, 50, epsilon=1)
    policy = marlkit.pretrain(algorithm, data, gamma=0.75, target_rate=0.5, **QUICK)
    values, batch = getattr(policy, "values", policy), batch_of(data)
    with torch.no_grad():
        learned = values.joint_value(values.scores(batch.observation), batch.actions, batch.states)
    assert learned[:, 0].mean().item() == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("algorithm", VALUE_LEARNERS)
def test_with_memory_each_learns_to_remember(algorithm):
    data = marlkit.collect(indifferent(2), MemoryProbe, 400, epsilon=1)
    policy = marlkit.pretrain(algorithm, data, net="gru", **QUICK)
    assert marlkit.evaluate(policy, MemoryProbe, 100).mean_return == 1


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("algorithm", BASELINES)
def test_each_saves_loads_obeys_masks_and_is_certified(algorithm, net, tmp_path):
    data = marlkit.collect(indifferent(4), MaskProbe, 20, epsilon=1)
    policy = marlkit.pretrain(algorithm, data, net=net, updates=2, width=8, out=tmp_path)
    assert same_weights(marlkit.load_policy(tmp_path), policy)
    smoothed = SmoothedPolicy(policy, samples=50, votes=5)
    assert smoothed.certify_return(MaskProbe, [0.01], horizon=1).finished[0.01]
    with pytest.raises(MarlkitError, match="Use pretrain"):
        marlkit.finetune(policy, MaskProbe)


def test_the_held_out_loss_shows_what_is_only_memorised(tmp_path):
    """The actions are random, so nothing learned about them carries over."""
    data = marlkit.collect(indifferent(2), Scripted, 12, epsilon=1)
    policy = marlkit.pretrain("bc", data, held_out=0.75, updates=205, lr=0.01, out=tmp_path)
    curve = json.loads((tmp_path / "run.json").read_text())["curve"]
    checks = [point for point in curve if "held_out_loss" in point]
    assert (len(checks), checks[-1]["updates"]) == (10, 205)
    assert checks[-1]["loss"] < 0.1 < 1 < checks[-1]["held_out_loss"] == policy.report.held_out_loss
    assert policy.report.held_out_accuracy == pytest.approx(0.5, abs=0.2)
    taught = marlkit.collect(torch.nn.Identity(), Scripted, 200, greedy=True)
    assert marlkit.pretrain("bc", taught, held_out=0.2, **QUICK).report.held_out_accuracy > 0.95
    with pytest.raises(MarlkitError, match="held_out"):
        marlkit.pretrain("bc", data, held_out=1)
