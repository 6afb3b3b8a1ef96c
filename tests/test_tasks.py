"""One model for many tasks."""

import functools
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import marlkit
from helpers import ALGORITHMS, Scripted, batch_of, indifferent, play, same_weights
from marlkit import AgentSpec, Block, MarlkitError, Part, SmoothedPolicy, TeamSpec
from marlkit.cli.main import main
from marlkit.learning.seeds import SeedRange
from marlkit.testing.probes import Probe, masked_space
from marlkit_policies.bc import BC

QUICK = {"updates": 150, "batch_steps": 64, "width": 32, "net": "mlp", "lr": 0.01}


class Crowd(Probe):
    """Each agent sees `others` random numbers and then a cue, and is paid for naming the cue."""

    def __init__(self, others, agents=2, actions=2, pay=1.0):
        self.features, self.actions, self.pay = others + 1, actions, pay
        super().__init__()
        self.possible_agents = [f"agent_{slot}" for slot in range(agents)]
        self.observation_spaces = dict.fromkeys(
            self.possible_agents, masked_space(others + 1, actions)
        )
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(actions))
        self.metadata["blocks"] = Block("other", others, ("mood",)), Block("self", 1, ("cue",))
        self.metadata["state_blocks"] = self.metadata["blocks"]

    def see(self, agent):
        return [*self.rng.integers(2, size=self.features - 1), self.cue % 2]

    def state(self):
        return np.array(self.see(None), np.float32)

    def play(self, actions):
        return self.pay * np.mean([a == self.cue % 2 for a in actions.values()]), self.agents


def crowd(*sizes, **options):
    return functools.partial(Crowd, *sizes, **options)


def shown(env, episodes=200):
    actions = env().actions
    return marlkit.collect(
        lambda x: torch.eye(actions)[x[:, -1].long()], env, episodes, greedy=True
    )


def earned(policy, env):
    return marlkit.evaluate(policy, env, 200).mean_return


@pytest.mark.parametrize(("padding", "expected"), [("blocks", 1), ("end", 0.5)])
def test_aligned_blocks_carry_over_to_a_larger_task_and_end_padding_does_not(padding, expected):
    unseen, data = crowd(6, agents=4), [shown(crowd(1)), shown(crowd(3, agents=3, actions=3))]
    policy = marlkit.pretrain("madt", data, room=unseen, padding=padding, **QUICK)
    assert earned(policy, crowd(3, agents=3, actions=3)) > (0.99 if padding == "blocks" else 0.6)
    assert earned(policy, unseen) == pytest.approx(expected, abs=0.1 * (expected < 1))


def test_an_unseen_task_is_played_acted_and_certified_at_its_own_sizes(tmp_path):
    unseen = crowd(5, agents=3)
    policy = marlkit.pretrain("madt", shown(crowd(1)), room=unseen, out=tmp_path, **QUICK)
    fitted = marlkit.load_policy(tmp_path, env=unseen)
    assert [play(unseen(), fitted.act, seed)[0] for seed in range(8)] == [3] * 8
    assert policy.task.size == 2 and policy.fitted_to(fitted.task).task.size == 3  # noqa: PT018
    # The weights of what it never saw are 0, so the cue's distance from 0.5 nearly decides.
    certificate = SmoothedPolicy(policy, 0.25, samples=2000, votes=11, seed=0).certify(unseen)
    assert certificate.episode_return == 1
    assert 0.3 < certificate.radius < 0.6


def test_a_task_without_room_is_refused_with_the_fix():
    policy = marlkit.pretrain("madt", [shown(crowd(1), 4), shown(crowd(3), 4)], updates=1)
    with pytest.raises(MarlkitError, match=r"room for 4 observation .* has 5. .*room="):
        earned(policy, crowd(4))

    def renamed():
        env = Crowd(1)
        env.metadata["blocks"] = Block("other", 1, ("size",)), Block("self", 1, ("cue",))
        return env

    with pytest.raises(MarlkitError, match="no room for 'size' of other 1"):
        earned(policy, renamed)
    with pytest.raises(MarlkitError, match=r'declares none for its 2.*padding="end"'):
        earned(policy, Scripted)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([Block("a", 3, ("x",))], "cover 3 features, and it has 2"),
        ([Block("a", 1, ("x", "x"))], "repeat a name"),
        ([Block("a", 1, ("x",))] * 2, "repeat a name"),
        ("self", "blocks='self' is not valid"),
    ],
)
def test_wrong_blocks_are_refused(blocks, message):
    with pytest.raises(MarlkitError, match=message):
        earned(indifferent(2), Scripted(blocks=blocks))


fields = st.lists(st.sampled_from("wxyz"), min_size=1, unique=True).map(tuple)
block = st.builds(Block, st.sampled_from("abc"), st.integers(1, 3), fields)
layout = st.lists(block, min_size=1, unique_by=lambda each: each.name).map(tuple)


@given(st.lists(layout, min_size=1, max_size=4))
def test_features_share_a_column_exactly_if_they_share_a_name(layouts):
    def spec(blocks):
        agent = AgentSpec("a", (Part((sum(each.width for each in blocks),)),), 2)
        return TeamSpec((agent,), 0, blocks=blocks)

    policy, owners = marlkit.Policy(TeamSpec.union(list(map(spec, layouts)))), set()
    for blocks in layouts:
        names = [(b.name, n, field) for b in blocks for n in range(b.count) for field in b.fields]
        aligned = policy.fitted_to(spec(blocks)).aligned_features(1.0 + torch.arange(len(names)))
        assert aligned.count_nonzero() == len(names)
        owners |= {(column, names[int(n) - 1]) for column, n in enumerate(aligned) if n}
    assert len(owners) == len(dict(owners)) == len({name for _, name in owners})


@pytest.mark.parametrize("name", ["3m", "2s_vs_1sc", "2s3z", "MMM2", "2c_vs_64zg"])
def test_smacs_blocks_name_what_the_entries_hold(name):
    data = marlkit.collect(
        indifferent(marlkit.make_env(f"smac-sim/{name}").team.spec.actions),
        f"smac-sim/{name}",
        2,
        epsilon=1,
    )
    env, episode = marlkit.make_env(f"smac-sim/{name}"), data[0]

    def read(blocks, values, name, field):
        starts = dict(
            zip((b.name for b in blocks), np.cumsum([0, *(b.width for b in blocks)]), strict=False)
        )
        block = next(b for b in blocks if b.name == name)
        own = values[..., starts[name] : starts[name] + block.width]
        return own[..., block.fields.index(field) :: len(block.fields)]

    seen = functools.partial(read, data.spec.blocks, episode.features)
    known = functools.partial(read, data.spec.state_blocks, episode.states)
    np.testing.assert_array_equal(seen("self", "health")[..., 0], known("ally", "health"))
    np.testing.assert_array_equal(seen("moves", "west")[..., 0], episode.masks[..., 5])
    visible = seen("enemy", "distance") > 0
    assert visible.any()
    np.testing.assert_array_equal(
        seen("enemy", "health"), known("enemy", "health")[:, None] * visible
    )
    env.reset(seed=int(SeedRange.TRAINING.derive_seeds(0, 1)[0]))
    kinds = np.array(list(env.team.scenario.kinds))[env.team.units["kind"][0]]
    for field in (f for f in data.spec.blocks[-1].fields if f.startswith("is ")):
        marked = np.concatenate([known(side, field)[0] for side in ("ally", "enemy")])
        np.testing.assert_array_equal(marked, kinds == field.removeprefix("is "))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_online_learner_learns_several_tasks_at_once(algorithm):
    envs, rows = [crowd(1), crowd(2, agents=3, actions=3, pay=100.0)], []
    options = {"steps": 2400, "round_steps": 100, "net": "mlp", "width": 32, "lr": 0.01}
    if algorithm in ("vdn", "qmix"):
        options["batch_steps"] = 100
    policy = marlkit.train(algorithm, envs, callback=lambda row, _: rows.append(row), **options)
    assert [earned(policy, env) for env in envs] == [1, 100]
    assert list(policy.reward_scales.values()) == pytest.approx([1, 0.01])
    assert rows[-1]["mean_return"] == (rows[-1]["mean_return/0"] + rows[-1]["mean_return/1"]) / 2
    assert (policy.task.size, rows[0]["steps"], rows[-1]["steps"]) == (2, 8, 2400)


@pytest.mark.parametrize("algorithm", ["bc", "bcq", "cql", "icq"])
def test_every_offline_learner_learns_several_tasks_at_once(algorithm):
    envs = [crowd(1), crowd(2, agents=3, actions=3)]
    policy = marlkit.pretrain(algorithm, list(map(shown, envs)), held_out=0.1, **QUICK)
    assert [earned(policy, env) for env in envs] == [1, 1]


def test_rewards_are_scaled_to_one_range_and_stay_so_in_fine_tuning(tmp_path):
    small, large = crowd(1), crowd(2, pay=500.0)
    data = [shown(small), shown(large)]

    def values(policy):
        with torch.no_grad():
            each = [policy.fitted_to(d.spec).values(batch_of(d))[:, 0].mean() for d in data]
        return torch.stack(each).tolist()

    policy = marlkit.pretrain("madt", data, out=tmp_path, **QUICK)
    assert values(policy) == pytest.approx([1, 1], abs=0.01)
    tuned = marlkit.finetune(marlkit.load_policy(tmp_path), large, steps=1000, round_steps=100)
    assert values(tuned)[1] == pytest.approx(1, abs=0.05)
    assert min(values(marlkit.pretrain("madt", data, reward_scales=[1, 1], **QUICK))) > 10
    with pytest.raises(MarlkitError, match="1 numbers for 2 tasks"):
        marlkit.pretrain("madt", data, reward_scales=[1])


def test_datasets_of_one_task_share_their_scale():
    poor = marlkit.collect(indifferent(2), crowd(1), 1, greedy=True, seed=1)
    policy = marlkit.pretrain("bc", [poor, shown(crowd(1)), shown(crowd(2, pay=4.0))], updates=1)
    assert list(policy.reward_scales.values()) == [1, 0.25]


def test_imported_episodes_take_an_environments_blocks(smac_data):
    path = smac_data / "recordings/3m.vlt"
    data = marlkit.load_dataset(path, env="smac-sim/3m")
    assert (data.env, data.steps) == ("smac-sim/3m", 1227)
    aligned = marlkit.pretrain("bc", data, room="smac-sim/2s3z", updates=1)
    assert aligned.spec.blocks
    unaligned = {"data": marlkit.load_dataset(path), "room": "smac-sim/8m", "updates": 1}
    assert not marlkit.pretrain("bc", padding="end", **unaligned).spec.blocks
    with pytest.raises(MarlkitError, match="declares no blocks"):
        marlkit.pretrain("bc", **unaligned)
    with pytest.raises(MarlkitError, match=r"has 3 agents, .* the environment has 8 agents"):
        marlkit.load_dataset(path, env="smac-sim/8m")


def test_the_commands_take_several_tasks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    maps = ["smac-sim/3m", "smac-sim/2m_vs_1z"]
    data = [
        marlkit.collect(indifferent(n), env, 4, epsilon=1, out=env[9:])
        for n, env in zip((9, 7), maps, strict=True)
    ]
    room = "--room smac-sim/3s_vs_4z --reward-scales 1 .5"
    assert main(f"pretrain madt 3m 2m_vs_1z --updates 2 {room} --out a".split()) == 0
    capsys.readouterr()
    assert main(f"finetune a {maps[1]} smac-sim/3s_vs_4z --steps 1 --out b --json".split()) == 0
    tasks = json.loads(capsys.readouterr().out)["tasks"]
    assert [task["env"] for task in tasks] == [maps[1], "smac-sim/3s_vs_4z"]
    policy = marlkit.pretrain(
        "madt", data, updates=2, room="smac-sim/3s_vs_4z", reward_scales=[1, 0.5]
    )
    tuned = marlkit.finetune(policy, [maps[1], "smac-sim/3s_vs_4z"], steps=1)
    assert same_weights(marlkit.load_policy("b"), tuned)


class Targets(Probe):
    """One of `count` things is marked, and the action aimed at it pays. Action 0 aims at none."""

    def __init__(self, count, first_action=1):
        self.features, self.actions = 2 * count, 1 + count
        super().__init__()
        self.metadata["blocks"] = (Block("thing", count, ("there", "marked"), first_action),)

    def see(self, agent):
        things = range(self.actions - 1)
        return np.ravel([(1, thing == self.cue % len(things)) for thing in things])

    def play(self, actions):
        return float(actions["a"] == 1 + self.cue % (self.actions - 1)), self.agents


@pytest.mark.parametrize("first_action", [1, None])
def test_spare_places_are_trained_if_the_block_says_which_actions_aim_at_it(first_action):
    few, many = (functools.partial(Targets, count, first_action) for count in (3, 5))
    data = marlkit.collect(lambda x: functional.pad(x[:, 1::2], (1, 0)), few, 200, greedy=True)
    policy = marlkit.pretrain("bc", data, room=many, noise=0.01, **QUICK)
    assert earned(policy, few) == 1
    assert earned(policy, many) == 1 if first_action else earned(policy, many) < 0.8
    with pytest.raises(MarlkitError, match="not the last of 4"):
        earned(policy, Targets(3, first_action=0))


def test_a_task_that_act_would_misread_is_not_certified():
    def swapped():
        env = Crowd(1)
        env.metadata["blocks"] = env.metadata["blocks"][::-1]
        return env

    policy = marlkit.train("mappo", [crowd(1), swapped], steps=8)
    smoothed = SmoothedPolicy(policy, samples=20, votes=3)
    for certify in (
        smoothed.certify,
        functools.partial(smoothed.certify_return, radii=[0.1], horizon=1),
    ):
        with pytest.raises(MarlkitError, match="not play what is certified"):
            certify(swapped)
    with marlkit.open_env(swapped) as (team, _):
        fitted = SmoothedPolicy(policy.fitted_to(team.spec), samples=20, votes=3, seed=0)
    assert fitted.certify(swapped).episode_return == play(swapped(), fitted.act)[0] / 2


def test_a_policy_that_does_not_align_gets_no_blocks_and_a_callback_gets_the_first_task():
    class Linear(marlkit.Policy):
        def __init__(self, spec, config=None):
            super().__init__(spec, config)
            self.layer = torch.nn.Linear(spec.features, spec.actions)

        def forward(self, seen, memory):
            padded = functional.pad(
                seen.features, (0, self.spec.features - seen.features.shape[-1])
            )
            return self.layer(padded)[..., : seen.mask.shape[-1]], ()

    few, many, tasks = functools.partial(Targets, 2), functools.partial(Targets, 4), []
    data = marlkit.collect(indifferent(3), few, 4)
    own = marlkit.pretrain(type("Own", (BC,), {"Policy": Linear}), data, room=many, updates=1)
    marlkit.pretrain("bc", data, room=many, updates=1, callback=lambda _, p: tasks.append(p.task))
    assert (own.spec.blocks, tasks) == ((), [data.spec])


def test_the_best_of_several_tasks_is_judged_on_scaled_returns(tmp_path):
    options = {"steps": 1000, "round_steps": 100, "lr": 0.01, "evaluations": 2}
    marlkit.train("mappo", [crowd(1), crowd(2, pay=100.0)], out=tmp_path, **options)
    assert earned(marlkit.load_policy(tmp_path / "best.safetensors"), crowd(1)) == 1
