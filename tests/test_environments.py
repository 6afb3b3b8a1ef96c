"""Other people's environments."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo.utils import BaseParallelWrapper

import marlkit
from helpers import ALGORITHMS, NETS, Scripted, indifferent
from marlkit import Ending, MarlkitError
from marlkit.envs.copies import PettingZooCopies
from marlkit.learning.seeds import SeedRange


def record(env, episodes=1):
    return marlkit.collect(indifferent(2), env, episodes=episodes, epsilon=1)


def test_agents_leave_and_join():
    (episode,) = record(Scripted({"early": (0, 2), "late": (1, 4)}))
    present = [[1, 0], [1, 1], [0, 1], [0, 1]]
    np.testing.assert_array_equal(episode.masks.any(-1), [*present, [0, 0]])
    np.testing.assert_array_equal(episode.actions >= 0, present)
    assert episode.rewards.tolist() == [2, 2, 1, 1]
    assert episode.ending == Ending.TERMINATED


def test_a_time_out_keeps_its_final_observation():
    env = Scripted({"a": (0, 9), "b": (0, 2)}, see=lambda agent, step: [step, 0], limit=2)
    (episode,) = record(env)
    assert episode.ending == Ending.TRUNCATED
    assert episode.features[:, 0, 0].tolist() == [0, 1, 2]
    assert episode.masks[-1].any(-1).tolist() == [True, False]


def test_a_shared_reward_counts_once_however_many_live():
    assert record(Scripted({"a": (0, 1), "b": (0, 3)}, shared_reward=True)).mean_return == 3


def test_an_environment_without_a_time_limit_is_cut():
    endless = {"a": (0, 10**9)}
    assert record(Scripted(endless, horizon=7)).steps == 7
    with pytest.warns(UserWarning, match="cut at 10000 steps"):
        (episode,) = record(Scripted(endless, see=lambda agent, step: [0, 0]))
    assert (len(episode.rewards), episode.ending) == (10_000, Ending.TRUNCATED)


def test_reused_arrays_are_copied_and_the_state_is_the_observations_joined():
    array = np.zeros(2, np.float32)

    def see(agent, step):
        array[:] = step
        return array

    (episode,) = record(Scripted(see=see, limit=2))
    assert episode.states.tolist() == [[0] * 4, [1] * 4, [2] * 4]


@pytest.mark.parametrize(("state", "kept"), [([[3], [4]], [3, 4]), ({"a": [3]}, [1, 2])])
def test_the_environments_own_state_is_used_if_it_is_an_array(state, kept):
    env = Scripted({"a": (0, 1)}, see=lambda *_: [1, 2])
    env.state = lambda: state
    assert record(env)[0].states[0].tolist() == kept


def test_an_attribute_named_state_is_not_called():
    assert len(marlkit.collect(indifferent(3), "pettingzoo/classic/rps-v2", episodes=2)) == 2


def test_agents_keep_their_order_and_need_not_be_strings():
    env = Scripted(dict.fromkeys([10, 2], (0, 1)), see=lambda agent, step: [agent, 0])
    assert record(env)[0].features[0, :, 0].tolist() == [10, 2]
    actions, _ = marlkit.train("vdn", env, steps=8).act(env.reset()[0])
    assert list(actions) == [10, 2]


def test_structured_observations_become_features():
    space = spaces.Dict(
        cell=spaces.Discrete(3, start=5),
        more=spaces.Tuple([spaces.Box(0, 9, (2, 1)), spaces.MultiDiscrete([2, 2])]),
    )
    seen = {"more": ([[7], [8]], [1, 0]), "cell": 6}
    (episode,) = record(Scripted({"a": (0, 1)}, {"a": space}, see=lambda agent, step: seen))
    assert episode.features[0, 0].tolist() == [0, 1, 0, 7, 8, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"see": lambda a, t: [0, np.nan if (a, t) == ("b", 2) else 0]}, "'b' at step 2 .* NaN"),
        ({"see": lambda a, t: [0, 0, 0]}, r"observation of agent 'a' at step 0 .* \(3,\)"),
        ({"mask": lambda env, a: np.ones(3)}, "action mask of agent 'a' at step 0"),
        ({"reward": lambda a, t, _: np.inf}, "reward of agent 'a' at step 1"),
        ({"chosen": {"b": spaces.Box(0, 1)}}, "Only discrete actions .* 'b' .* continuous"),
        ({"observed": {"a": spaces.Text(3)}}, "type Text are not supported"),
    ],
)
def test_a_faulty_environment_gets_an_error_that_names_the_cause(fault, message):
    with pytest.raises(MarlkitError, match=message):
        record(Scripted(**fault))


def test_copies_draw_their_own_randomness_and_are_closed():
    made = []

    def factory():
        made.append(Scripted())
        return made[-1]

    data = record(factory, episodes=40)
    assert len({episode.features.tobytes() for episode in data}) == 40
    assert len(made) == 32
    assert all(env.closed for env in made)
    with pytest.raises(MarlkitError, match="new environment at every call"):
        record(lambda: made[0], episodes=2)


def test_the_callers_instance_is_left_open():
    env = Scripted()
    assert len(record(env, episodes=3)) == 3
    assert not env.closed


def test_built_in_games_run_in_batch_however_they_are_passed_unless_wrapped():
    face = marlkit.make_env("Switch2-v0", max_steps=9)
    for env in ("Switch2-v0", face, lambda: face, BaseParallelWrapper(face)):
        with marlkit.open_env(env) as (team, _):
            assert isinstance(team, PettingZooCopies) == isinstance(env, BaseParallelWrapper)
            assert team.spec.horizon == (50 if env == "Switch2-v0" else 9)


def test_gymnasium_is_a_team_of_one():
    def balance(features):
        lean = features[:, 2] + features[:, 3]
        return torch.stack([-lean, lean], -1)

    env = gymnasium.make("CartPole-v1", max_episode_steps=30)
    assert {e.ending for e in marlkit.collect(balance, env, 3, greedy=True)} == {Ending.TRUNCATED}
    falling = marlkit.collect(indifferent(2), "gymnasium/CartPole-v1", 3, greedy=True)
    assert {episode.ending for episode in falling} == {Ending.TERMINATED}
    first_seed = int(SeedRange.TRAINING.derive_seeds(0, 1)[0])
    np.testing.assert_array_equal(falling[0].features[0, 0], env.reset(seed=first_seed)[0])


def test_wins_are_counted_where_the_environment_reports_them():
    class Battle(Scripted):
        def step(self, actions):
            *rest, infos = super().step(actions)
            return *rest, {agent: {"battle_won": self.rng.random() < 0.25} for agent in infos}

    solo = {"a": (0, 1)}
    assert marlkit.evaluate(indifferent(2), Battle(solo), 400).win_rate == pytest.approx(0.25, 0.3)
    assert marlkit.evaluate(indifferent(2), Scripted(solo)).win_rate is None


def test_a_factory_in_the_users_file(tmp_path):
    (tmp_path / "mine.py").write_text("from marlkit.testing import MaskProbe as make\n")
    assert str(marlkit.make_env(f"{tmp_path}/mine.py:make")) == "MaskProbe"
    assert str(marlkit.make_env("marlkit.testing:DeathProbe")) == "DeathProbe"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("checkers-v0", {}, "Did you mean 'Checkers-v0'"),
        ("Checkers-v7", {}, "Unknown environment 'Checkers-v7'"),
        ("Checkers-v0", {"max_step": 3}, "Did you mean 'max_steps'"),
        ("Checkers-v0", {"max_steps": 0}, "max_steps=0 is not valid"),
        ("pettingzoo/mpe/simple_sprea-v4", {}, "Did you mean 'pettingzoo/mpe/simple_spread-v4'"),
        ("gymnasium/CartPol-v1", {}, "Did you mean: `CartPole`"),
        ("no_such_module:make", {}, "No module named 'no_such_module'"),
    ],
)
def test_bad_names(name, options, message):
    with pytest.raises(MarlkitError, match=message):
        marlkit.make_env(name, **options)


AGENTS = st.tuples(
    st.integers(0, 2), st.integers(1, 4), st.integers(1, 5), st.integers(1, 4), st.integers(-2, 2)
)


@settings(max_examples=30)
@given(
    st.lists(AGENTS, min_size=1, max_size=4),
    st.sampled_from(ALGORITHMS),
    st.sampled_from(NETS),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0.0, 1.0, 1e4]),
)
def test_random_teams_train_and_certify_without_an_illegal_action(
    agents, algorithm, net, shared, state, reward
):
    """Sizes, action offsets and lifetimes differ, and random masks leave some agents idle."""
    team = dict(zip("abcd", agents, strict=False))

    def env():
        return Scripted(
            {a: (born, born + life) for a, (born, life, *_) in team.items()} | {"z": (0, 3)},
            {a: spaces.Box(-1, 1, (size,)) for a, (_, _, size, _, _) in team.items()},
            {a: spaces.Discrete(count, start=start) for a, (*_, count, start) in team.items()},
            mask=lambda env, a: env.rng.integers(2, size=env.action_spaces[a].n, dtype=np.int8),
            reward=lambda *_: reward,
            limit=5,
        )

    network = {"net": net, "shared": shared, "state": state, "width": 8}
    network |= {"context": 2} if net == "transformer" else {}
    policy = marlkit.train(algorithm, env, steps=40, round_steps=20, **network)
    assert all(weight.isfinite().all() for weight in policy.state_dict().values())
    certificate = marlkit.SmoothedPolicy(policy, samples=20, votes=5, seed=0).certify(env)
    assert certificate.episode_return == marlkit.evaluate(policy, env, 1).mean_return
