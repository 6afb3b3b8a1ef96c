"""How `train`, `pretrain` and `finetune` behave, apart from what they learn."""

import copy
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import marlkit
from helpers import ALGORITHMS, Scripted, indifferent, play, same_weights
from marlkit import MarlkitError
from marlkit.core import registry
from marlkit.data.buffer import ReplayBuffer
from marlkit.learning import recording


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_seed_fixes_the_result_and_global_generators_are_left_alone(algorithm):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()
    first, again, other = (
        marlkit.train(algorithm, "TrafficJunction4-v0", steps=300, seed=seed) for seed in (1, 1, 2)
    )
    assert same_weights(first, again)
    assert not same_weights(first, other)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_finetuning_leaves_the_original_as_it_was(trained, algorithm):
    policy = trained(algorithm)
    before = copy.deepcopy(policy)
    assert not same_weights(marlkit.finetune(policy, "Switch2-v0", steps=200), before)
    assert same_weights(policy, before)


def test_a_policy_works_where_it_has_room(trained):
    small = marlkit.finetune(trained("qmix", "Switch4-v1"), "Switch2-v0", steps=200)
    total, _ = play(marlkit.make_env("Switch2-v0"), small.act)
    assert total == pytest.approx(marlkit.evaluate(small, "Switch2-v0").mean_return)
    with pytest.raises(MarlkitError, match=r"room for 8 observation features.* has 47"):
        marlkit.evaluate(small, "Checkers-v0")


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("qmx", {}, "Did you mean 'qmix'"),
        (dict, {}, "subclass of marlkit.Algorithm"),
        ("vdn", {"gama": 0.9}, "Unknown option 'gama'. Did you mean 'gamma'"),
        ("vdn", {"net": "lstm"}, "choices are: gru, mlp, transformer"),
        ("vdn", {"gamma": 1.5}, "gamma=1.5 is not valid"),
        ("vdn", {"lr": float("nan")}, "lr=nan is not valid"),
        ("vdn", {"steps": 0}, "steps=0 is not valid"),
        ("vdn", {"seed": -1}, "seed=-1 is not valid"),
        ("madt", {"heads": 3}, "multiple of heads"),
        ("madt", {"width": 8192, "layers": 64}, "the limit is 1,000,000,000"),
        ("mappo", {"lr": 1e30, "steps": 300}, "diverged"),
    ],
)
def test_bad_arguments(algorithm, options, message):
    with pytest.raises(MarlkitError, match=message):
        marlkit.train(algorithm, "Switch2-v0", **options)


def test_stages_refuse_what_they_cannot_do(trained):
    data = marlkit.collect(indifferent(2), Scripted, episodes=2)
    with pytest.raises(MarlkitError, match="VDN cannot learn from a dataset"):
        marlkit.pretrain("vdn", data)
    with pytest.raises(MarlkitError, match="must be a dataset"):
        marlkit.pretrain("madt", "some/folder")
    with pytest.raises(MarlkitError, match="keeps the network, which has net='gru'"):
        marlkit.finetune(trained("vdn"), "Switch2-v0", net="mlp")


def test_without_out_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    marlkit.train("vdn", Scripted, steps=9)
    assert not list(tmp_path.iterdir())


def test_the_buffer_drops_the_oldest_at_either_limit():
    rounds = [marlkit.collect(indifferent(2), Scripted, episodes=2, seed=seed) for seed in range(5)]
    for buffer in (
        ReplayBuffer(None, 13, 1e9),
        ReplayBuffer(None, 1000, 2.5 * rounds[0].shards[0].bytes),
    ):
        stored = [buffer.add(episodes) for episodes in rounds][-1]
        assert stored.steps == 12
        np.testing.assert_array_equal(stored[0].features, rounds[3][0].features)


def test_a_recording_past_the_limit_is_refused_early():
    with pytest.raises(MarlkitError, match=f"limit .* {recording.MAX_RECORDING_BYTES >> 30} GiB"):
        marlkit.collect(indifferent(5), "Checkers-v0", episodes=10**7)


@pytest.mark.parametrize("algorithm", ["vdn", "mappo"])
def test_evaluate_is_greedy_and_collect_is_not(trained, algorithm):
    def distinct(**options):
        data = marlkit.collect(trained(algorithm), "Switch2-v0", episodes=20, **options)
        return len({episode.actions.tobytes() for episode in data})

    assert (distinct(greedy=True), distinct() > 15) == (1, True)
    evaluation = marlkit.evaluate(trained(algorithm), "Switch2-v0", episodes=300)
    assert (len(evaluation.returns), len(set(evaluation.returns))) == (300, 1)
    assert json.loads(evaluation.to_json())["mean_return"] == pytest.approx(evaluation.returns[0])


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A third party's package with one good environment plugin and one broken one."""
    (tmp_path / "theirs.py").write_text(
        "import marlkit, marlkit.testing\n"
        "plugin = marlkit.EnvPlugin(lambda name: marlkit.testing.MaskProbe(), ['Theirs-v1'],\n"
        "    suggested={'Theirs-v1': {'steps': 8, 'width': 6, 'td_lambda': 0.1,\n"
        "        'qmix': {'width': 10}}})\n"
    )
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text(
        "[marlkit.envs]\nTheirs = theirs:plugin\nBroken = no_such_module:plugin\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry._entry_points.cache_clear()
    yield
    registry._entry_points.cache_clear()


@pytest.mark.usefixtures("installed")
def test_plugins_come_from_entry_points_and_may_suggest_settings():
    names, errors = registry.environment_names()
    assert {"Theirs-v1", "Checkers-v0"} <= set(names)
    assert ["'Broken' failed to load" in error for error in errors] == [True]
    assert marlkit.train("mappo", marlkit.make_env("Theirs-v1")).config.width == 6
    assert marlkit.train("vdn", "Theirs-v1", width=4).config.width == 4
    assert marlkit.train("qmix", "Theirs-v1").config.width == 10


def test_an_algorithm_that_is_not_installed_loads_when_it_is_named(tmp_path):
    class Idle(marlkit.Algorithm):
        Policy = marlkit.NetworkPolicy

        @dataclass(frozen=True, kw_only=True)
        class Config(marlkit.OnPolicyConfig):
            weight: float = 1.0

        def loss(self, batch):
            return self.config.weight * self.policy.scores(batch.observation).square().mean()

    policy = marlkit.train(Idle, Scripted, steps=9, weight=2, out=tmp_path)
    with pytest.raises(MarlkitError, match=r"needs the algorithm .*Idle"):
        marlkit.load_policy(tmp_path)
    assert same_weights(marlkit.load_policy(tmp_path, algorithm=Idle), policy)
