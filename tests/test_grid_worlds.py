"""The built-in environments, against the real ma-gym and PettingZoo's own tests."""

import importlib.util
import random
import sys

import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test, state_test
from pettingzoo.utils import parallel_to_aec

import marlkit
from helpers import indifferent
from marlkit_wrappers import ma_gym
from marlkit_wrappers.randomness import chance

DETERMINISTIC = [f"{game}-v{n}" for game in ("Checkers", "Switch2", "Switch4") for n in range(4)]
TRAFFIC = [f"TrafficJunction{cars}-v{n}" for cars in (4, 10) for n in range(2)]

needs_ma_gym = pytest.mark.skipif(
    importlib.util.find_spec("ma_gym") is None, reason="needs ma-gym: run `make setup`"
)


class KernelDraws:
    """Stands in for `random` inside ma-gym, and gives it the draws that the kernel makes."""

    def __init__(self, seed):
        self.world = np.array([(seed,)], [("generator", "u8")])[0]

    def uniform(self, low, high):
        return low + (high - low) * chance(self.world)

    def randint(self, low, high):
        return low + int(self.uniform(0, high - low + 1))

    def choice(self, items):
        return items[self.randint(0, len(items) - 1)]

    def shuffle(self, items):
        for last in reversed(range(1, len(items))):
            other = self.randint(0, last)
            items[last], items[other] = items[other], items[last]


def compare_episode(ours, real, seed, weights=None):
    """Play the same random actions in both. Returns how many agents finished early."""
    rng, finished = np.random.default_rng(seed), 0
    observations, _ = ours.reset(seed=seed)
    theirs, done = real.reset(), [False]
    while True:
        for agent, seen in observations.items():
            assert ours.observation_space(agent).contains(seen)
            expected = np.float32(theirs[ours.possible_agents.index(agent)])
            np.testing.assert_array_equal(seen["observation"], expected)
        if all(done):
            return finished
        actions = rng.choice(real.action_space[0].n, real.n_agents, p=weights).tolist()
        theirs, earned, done, _ = real.step(actions)
        observations, rewards, terminations, truncations, _ = ours.step(
            dict(zip(ours.possible_agents, actions, strict=True))
        )
        assert [rewards.get(agent, 0) for agent in ours.possible_agents] == earned
        assert [agent not in ours.agents for agent in ours.possible_agents] == done
        assert not any(truncations.values()) or real._step_count == ours.metadata["horizon"]
        finished += sum(terminations.values())


@needs_ma_gym
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_checkers_and_switch_match_ma_gym(name):
    ours, real = marlkit.make_env(name), ma_gym.real_env(f"ma-gym/{name}")
    assert sum(compare_episode(ours, real, seed) for seed in range(60)) > 0


@needs_ma_gym
@pytest.mark.parametrize("name", TRAFFIC)
def test_traffic_junction_matches_ma_gym_given_the_same_draws(name, monkeypatch):
    ours, finished = marlkit.make_env(name), 0
    for seed, gas in enumerate([0.1, 0.2, 0.5, 0.5, 0.8, 1.0] * 3):
        real = ma_gym.real_env(f"ma-gym/{name}")
        monkeypatch.setattr(sys.modules[type(real).__module__], "random", KernelDraws(seed))
        finished += compare_episode(ours, real, seed, [gas, 1 - gas])
    assert finished > 0


@needs_ma_gym
def test_the_comparison_notices_other_rules():
    with pytest.raises(AssertionError):
        compare_episode(
            marlkit.make_env("Checkers-v0", step_cost=-0.02),
            ma_gym.real_env("ma-gym/Checkers-v0"),
            seed=0,
        )


@needs_ma_gym
@pytest.mark.parametrize("name", ["Checkers-v3", "Switch4-v2"])
def test_the_adapter_records_what_the_built_in_game_does(name):
    ours, theirs = (
        marlkit.collect(indifferent(5), env, episodes=30, epsilon=1)
        for env in (name, f"ma-gym/{name}")
    )
    for built_in, adapted in zip(ours, theirs, strict=True):
        assert built_in.ending == adapted.ending
        np.testing.assert_array_equal(built_in.actions, adapted.actions)
        np.testing.assert_allclose(built_in.rewards, adapted.rewards)
        present = adapted.masks.any(-1)
        np.testing.assert_array_equal(built_in.features[present], adapted.features[present])


@pytest.mark.parametrize("prefix", ["", pytest.param("ma-gym/", marks=needs_ma_gym)])
def test_arriving_on_the_last_step_is_no_time_out(prefix):
    env = marlkit.make_env(f"{prefix}Switch2-v0", max_steps=7)
    env.reset()
    for first, second in zip([0, 3, 3, 3, 3, 3, 2], [3, 0, 0, 4, 4, 4, 4], strict=True):
        _, rewards, terminations, truncations, _ = env.step({"agent_0": first, "agent_1": second})
    assert rewards == {"agent_0": 5, "agent_1": -0.1}
    assert terminations == {"agent_0": True, "agent_1": False}
    assert truncations == {"agent_0": False, "agent_1": True}


@pytest.mark.filterwarnings("ignore:No agents present")
@pytest.mark.parametrize("name", DETERMINISTIC + TRAFFIC)
def test_pettingzoo_accepts_the_built_in_games(name):
    parallel_api_test(marlkit.make_env(name), num_cycles=200)
    parallel_seed_test(lambda: marlkit.make_env(name))
    state_test(parallel_to_aec(marlkit.make_env(name)), marlkit.make_env(name))


@needs_ma_gym
@pytest.mark.parametrize("name", [name for name in ma_gym.GAMES if name.endswith("v0")])
def test_pettingzoo_accepts_the_adapter(name):
    before = random.getstate()
    parallel_api_test(marlkit.make_env(name), num_cycles=200)
    parallel_seed_test(lambda: marlkit.make_env(name))
    assert random.getstate() == before
    env = marlkit.make_env(name)
    scorer = indifferent(env.action_space("agent_0").n)
    assert marlkit.evaluate(scorer, env, 2) == marlkit.evaluate(scorer, name, 2)


def test_a_missing_ma_gym_gets_the_install_steps(monkeypatch):
    monkeypatch.setitem(sys.modules, "ma_gym.envs.checkers", None)
    with pytest.raises(marlkit.MarlkitError, match="pip install --no-deps ma-gym"):
        marlkit.make_env("ma-gym/Checkers-v0")


@pytest.mark.parametrize("name", ["Checkers-v2", "Switch4-v0", "TrafficJunction10-v0"])
def test_a_snapshot_replays_exactly_in_another_instance(name):
    def go_on(env):
        rng, trace = np.random.default_rng(1), []
        while env.agents:
            seen, *rest, _ = env.step({agent: rng.integers(2) for agent in env.agents})
            trace.append([seen, rest, env.state()])
        return trace

    env, other = marlkit.make_env(name), marlkit.make_env(name)
    env.reset(seed=5)
    for _ in range(3):
        observations, *_ = env.step(dict.fromkeys(env.agents, 0))
    snapshot = env.snapshot()
    expected = go_on(env)
    np.testing.assert_equal(other.restore(snapshot)[0], observations)
    np.testing.assert_equal(go_on(other), expected)
    other.restore(env.snapshot())
    assert other.agents == []
    with pytest.raises(marlkit.MarlkitError, match="another environment"):
        marlkit.make_env("Switch2-v0").restore(snapshot)


def test_copies_in_a_batch_equal_single_games_and_differ_from_each_other():
    class OneAtATime(marlkit.PettingZooFace):
        pass

    face = marlkit.make_env("TrafficJunction10-v0")
    single = OneAtATime(face.build, "single")
    batch, alone = (marlkit.evaluate(indifferent(2), env, episodes=12) for env in (face, single))
    assert batch.returns == pytest.approx(alone.returns)
    assert len(set(batch.returns)) > 6


@pytest.mark.parametrize("name", ["Checkers-v0", "Switch4-v0", "TrafficJunction4-v0"])
def test_rendering_follows_the_game(name):
    env = marlkit.make_env(name, render_mode="rgb_array")
    env.reset(seed=0)
    first = env.render()
    env.step(dict.fromkeys(env.agents, 0))
    assert (first.dtype, first.shape[2]) == (np.uint8, 3)
    assert (env.render() != first).any()


@pytest.mark.parametrize("actions", [{"agent_0": 5, "agent_1": 0}, {"agent_0": -1}, {}])
def test_a_bad_action_is_refused(actions):
    env = marlkit.make_env("Checkers-v0")
    env.reset()
    with pytest.raises(marlkit.MarlkitError, match="'agent_0' needs an action in Discrete"):
        env.step(actions)
