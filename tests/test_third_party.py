"""Real environments from other packages, with no code of their own."""

import gymnasium
import numpy as np
import pettingzoo
import pytest
import supersuit
import torch

import marlkit
from helpers import indifferent
from marlkit import Copies, Ending, MarlkitError

SPREAD = "pettingzoo/mpe/simple_spread-v4"
PISTONBALL = "pettingzoo/butterfly/pistonball-v6"
FORAGING = "lbforaging:Foraging-8x8-2p-2f-coop-v3"
WAREHOUSE = "rware:rware-tiny-2ag-v2"
SHORT_TASKS = [
    f"{SPREAD}(max_cycles=4)",
    "pettingzoo/mpe/simple_speaker_listener-v4(max_cycles=4)",
    "pettingzoo/sisl/pursuit-v6(max_cycles=4)",
    "pettingzoo/butterfly/knights_archers_zombies-v11(max_cycles=4)",
    f"{PISTONBALL}(continuous=False, max_cycles=2)",
    f"gymnasium/{FORAGING}(max_episode_steps=4)",
    f"gymnasium/{WAREHOUSE}(max_steps=4)",
    "gymnasium/rware-tiny-2ag-v2(max_steps=4, msg_bits=2)",
    "gymnasium/CartPole-v1(max_episode_steps=4)",
    "pettingzoo/classic/tictactoe-v3",
]


def replayed(certificate, env):
    """The return of the certified actions, played through PettingZoo's interface."""
    game = marlkit.make_env(env) if isinstance(env, str) else env()
    game.reset(seed=certificate.env_seed)
    earned = sum(sum(game.step(step.actions)[1].values()) for step in certificate.steps)
    assert not game.agents
    return earned


def pipeline(env, folder):
    """Train, record, pre-train, fine-tune and certify, through files."""
    teacher = marlkit.train("qmix", env, steps=8, width=8)
    marlkit.collect(teacher, env, episodes=2, out=folder / "data")
    student = marlkit.pretrain("madt", marlkit.load_dataset(folder / "data"), updates=1, width=8)
    marlkit.finetune(student, env, steps=8, epochs=1).save(folder / "policy")
    policy = marlkit.load_policy(folder / "policy")
    assert all(weight.isfinite().all() for weight in policy.state_dict().values())
    certificate = marlkit.SmoothedPolicy(policy, 1e-3, samples=40, votes=3, seed=0).certify(env)
    assert certificate.episode_return == pytest.approx(replayed(certificate, env))
    assert max(radius for step in certificate.steps for radius in step.radii.values()) > 0
    assert certificate.to_json()
    return policy


@pytest.mark.parametrize("name", SHORT_TASKS)
def test_each_trains_records_pretrains_finetunes_and_certifies(name, tmp_path):
    assert pipeline(name, tmp_path).origin.env == name


def test_so_does_one_that_supersuit_has_wrapped(tmp_path):
    def env():
        game = marlkit.make_env(PISTONBALL, continuous=False, n_pistons=4, max_cycles=2)
        grey = supersuit.resize_v1(supersuit.color_reduction_v0(game, "B"), 10, 12)
        return supersuit.frame_stack_v1(grey, 2)

    policy = pipeline(env, tmp_path)
    assert (policy.task.agents[0].parts[0].shape, policy.origin.env) == ((12, 10, 2), None)


def random_play(env, actions, episodes=1):
    return marlkit.collect(indifferent(actions), env, episodes=episodes, epsilon=1)


@pytest.mark.parametrize(
    ("env_id", "options", "actions", "steps"),
    [(FORAGING, {}, 6, 50), (WAREHOUSE, {"max_steps": 9}, 5, 9)],
)
def test_a_time_out_that_is_reported_as_terminated_is_truncated(env_id, options, actions, steps):
    bare = gymnasium.make(env_id, disable_env_checker=True, **options)
    bare.reset(seed=0)
    assert [bare.step((0, 0))[2:4] for _ in range(steps)][-1] == (True, False)
    for env in (bare, marlkit.make_env(f"gymnasium/{env_id}", **options)):
        data = marlkit.collect(indifferent(actions), env, episodes=1, greedy=True)
        assert (data[0].ending, data.steps, data.spec.horizon) == (Ending.TRUNCATED, steps, steps)


def test_their_real_endings_stay_terminations():
    data = random_play("gymnasium/Foraging-5x5-2p-1f-v3", 6, episodes=12)
    eaten = [bool(episode.rewards.sum()) for episode in data]
    assert [episode.ending == Ending.TERMINATED for episode in data] == eaten
    assert set(eaten) == {True, False}
    (stalled,) = random_play(f"gymnasium/{WAREHOUSE}(max_inactivity_steps=3)", 5)
    assert (stalled.ending, len(stalled.rewards)) == (Ending.TERMINATED, 3)


def test_a_seed_gives_the_start_that_a_new_foraging_environment_would():
    bare, ours = gymnasium.make(FORAGING), marlkit.make_env(f"gymnasium/{FORAGING}")
    first, second = (bare.reset(seed=3)[0][0].tolist() for _ in range(2))
    assert first != second
    assert [ours.reset(seed=3)[0]["agent_0"].tolist() for _ in range(2)] == [first, first]


def test_a_seed_decides_when_the_first_zombie_comes():
    def second_episode_repeats(env):
        first, second = (random_play(env, 6)[0].features for _ in range(2))
        return np.array_equal(first, second)

    env_id, options = "butterfly/knights_archers_zombies-v11", {"max_cycles": 4, "spawn_delay": 3}
    assert not second_episode_repeats(pettingzoo.make("parallel", env_id, **options))
    assert second_episode_repeats(marlkit.make_env(f"pettingzoo/{env_id}", **options))


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        (f"{PISTONBALL}(continuous=False, max_cycles=2, n_pistons=4)", 3),
        (f"gymnasium/{FORAGING}(max_episode_steps=3)", 6),
    ],
)
def test_a_certified_return_is_what_a_policy_that_ignores_noise_earns(name, actions):
    def steady(features):
        return torch.arange(float(actions)).expand(len(features), actions)

    certificate = marlkit.SmoothedPolicy(steady, samples=100).certify_return(name, radii=[0.01])
    assert certificate.bounds[0.01] == pytest.approx(marlkit.evaluate(steady, name, 1).mean_return)


def test_pistonball_is_shrunk_to_fit_in_memory():
    shapes = {}
    for shrink in (None, 1):
        name = f"{PISTONBALL}(continuous=False, shrink={shrink})"
        with marlkit.open_env(name) as (team, label):
            spec = team.spec
            shapes[shrink] = spec.agents[0].parts[0].shape, spec.state_size, team.max_copies
    assert shapes == {None: ((58, 15, 3), 70 * 110 * 3, 14), 1: ((457, 120, 3), 560 * 880 * 3, 1)}
    assert label.suggested["round_steps"] == 4 * spec.horizon
    with marlkit.open_env(Copies(name, copies=3)) as (team, _):
        assert team.max_copies == 3
    with pytest.raises(MarlkitError, match="Only discrete actions"):
        marlkit.train("mappo", PISTONBALL)
    with pytest.raises(MarlkitError, match="RGB pictures"):
        marlkit.make_env(SPREAD, shrink=2)


def test_a_shrunk_picture_is_the_mean_of_its_squares():
    whole, small = (
        marlkit.make_env(PISTONBALL, n_pistons=4, shrink=shrink).reset(seed=0)[0]["piston_3"]
        for shrink in (1, 8)
    )
    means = whole[:456].reshape(57, 8, 15, 8, 3).mean((1, 3))
    assert means.std() > 5
    np.testing.assert_allclose(small[:57], means, atol=1)


@pytest.mark.parametrize("env_id", ["mpe/simple_spread-v4", "mpe/simple_push-v3"])
def test_mpe_records_the_same_by_name_as_through_its_aec_form_and_its_own_state(env_id):
    (named,) = random_play(f"pettingzoo/{env_id}", 5)
    (converted,) = random_play(pettingzoo.make("aec", env_id), 5)
    for field in ("features", "states", "rewards"):
        np.testing.assert_array_equal(getattr(named, field), getattr(converted, field))


def test_agents_who_take_turns_are_absent_while_they_wait():
    env = pettingzoo.make("aec", "classic/rps-v2", max_cycles=2)
    env.metadata = {"is_parallelizable": False}
    (episode,) = random_play(env, 3)
    assert (episode.actions >= 0).tolist() == [[True, False], [False, True]] * 2
    (together,) = random_play(pettingzoo.make("aec", "classic/rps-v2", max_cycles=2), 3)
    assert (together.actions >= 0).tolist() == [[True, True]] * 2
