"""MultiDiscrete actions, and Gymnasium's tuples of agents."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import marlkit
from helpers import Scripted, indifferent
from marlkit import Ending, MarlkitError
from marlkit.smoothing.witness import witness_of

SPACE = spaces.MultiDiscrete([2, 3], start=[-1, 5])


class Combining(Scripted):
    """One agent and one step, which keeps the actions that it gets."""

    def __init__(self, space=SPACE, mask=None, **options):
        options = {"see": lambda *_: [0, 0], "mask": mask and (lambda *_: mask), **options}
        super().__init__({"a": (0, 1)}, chosen={"a": space}, **options)
        self.played = set()

    def step(self, actions):
        assert actions["a"].dtype == np.int64
        self.played.add(tuple(actions["a"].ravel().tolist()))
        self.infos = {"a": {}}
        return super().step(actions)

    def state(self):
        return np.zeros(1)


def masks(*entries):
    return tuple(np.array(entry, np.int8) for entry in entries)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (SPACE, None),
        (SPACE, masks([0, 1], [1, 0, 1])),
        (SPACE, masks([1, 1], [0, 0, 0])),
        (spaces.MultiDiscrete([[2], [3]]), (masks([1, 1]), masks([0, 1, 0]))),
    ],
)
def test_the_legal_combinations_are_those_that_gymnasium_samples(space, mask):
    env = Combining(space, mask)
    marlkit.collect(indifferent(6), env, episodes=60, epsilon=1)
    space.seed(0)
    assert env.played == {tuple(space.sample(mask).ravel().tolist()) for _ in range(200)}


def test_an_agent_with_no_legal_value_at_all_is_absent():
    (episode,) = marlkit.collect(indifferent(6), Combining(mask=masks([0, 0], [0, 0, 0])), 1)
    assert episode.actions.tolist() == [[marlkit.NO_ACTION]]


def test_a_combination_is_learned_saved_and_certified(tmp_path):
    env = Combining(reward=lambda agent, step, action: float(action.tolist() == [0, 6]))
    marlkit.train("vdn", env, steps=400, round_steps=50, batch_steps=50).save(tmp_path / "policy")
    policy, observations = marlkit.load_policy(tmp_path / "policy"), env.reset()[0]
    smoothed = marlkit.SmoothedPolicy(policy, 1e-6, samples=50, votes=5, seed=0)
    for player in (policy, smoothed):
        assert player.act(observations)[0]["a"].tolist() == [0, 6]
    assert smoothed.certify(env).to_dict()["steps"][0]["actions"] == {"a": [0, 6]}
    assert '"actions": {"a": [0, 6]}' in smoothed.certify_step(observations).to_json()
    assert witness_of(policy.task, 1.0, 0, [[4]]).replay(env) == 1
    (agent,) = policy.task.agents
    assert [agent.action_index(agent.env_action(index)) for index in range(6)] == [*range(6)]
    with pytest.raises(MarlkitError, match="do not match"):
        replace(agent, actions=7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": spaces.MultiDiscrete([2**32] * 2)}, "over 4096 combinations"),
        ({"mask": (1,) * 6}, "action mask .* tuple of 2 arrays"),
        ({"mask": masks([1, 1, 1], [1, 1])}, r"action mask .* should be \(2,\)"),
    ],
)
def test_bad_combinations(options, message):
    with pytest.raises(MarlkitError, match=message):
        marlkit.evaluate(indifferent(6), Combining(**options))


class Pair(gymnasium.Env):
    """The first agent is done after one step, and the second after two."""

    observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 9, (1,))])
    action_space = spaces.Tuple([spaces.Discrete(2, start=4), spaces.Discrete(2)])

    def __init__(self, reward):
        self.reward, self.played = reward, []

    def reset(self, seed=None, options=None):
        self.steps = 0
        return (0, [7]), {"action_mask": masks([0, 1], [1, 0])}

    def step(self, action):
        self.played.append(action)
        self.steps += 1
        info = {"action_mask": masks([0, 1], [0, 1])}
        return (self.steps, [7]), self.reward, [True, self.steps == 2], False, info


@pytest.mark.parametrize(("reward", "earned"), [([1, 2], 3), (np.array([1, 2]), 3), (0.1, 0.1)])
def test_each_member_of_a_tuple_is_an_agent(reward, earned):
    env = Pair(reward)
    (episode,) = marlkit.collect(indifferent(2), env, episodes=1, epsilon=1)
    assert env.played == [(5, 0), (4, 1)]
    assert episode.features[:2].tolist() == [[[1, 0, 0], [7, 0, 0]], [[0, 0, 0], [7, 0, 0]]]
    assert (episode.rewards.tolist(), episode.ending) == ([earned] * 2, Ending.TERMINATED)


def test_a_tuple_of_the_wrong_length_is_refused():
    with pytest.raises(MarlkitError, match="must give 2 rewards"):
        marlkit.evaluate(indifferent(2), Pair([1, 2, 3]))
