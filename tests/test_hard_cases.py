"""Environments that trip learners up, with every algorithm. Offline ones learn from a recording."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marlkit
from helpers import ALGORITHMS, Scripted, batch_of, play, same_weights
from marlkit import MarlkitError
from marlkit.core.algorithm import find_algorithm
from marlkit.envs import copies
from marlkit.testing import DeathProbe, ObstacleCourse
from stages import LEARNERS, is_finite, learn, recorded


def naming_the_cue():
    """Each agent earns 1 a step for naming its own cue. One leaves as the other joins."""

    def see(agent, step):
        env.cues[agent, step] = env.rng.integers(2)
        return np.eye(2)[env.cues[agent, step]]

    def reward(agent, step, action):
        return float(action is not None and action == env.cues[agent, step - 1])

    env = Scripted({"early": (0, 1), "late": (1, 2)}, see=see, reward=reward)
    env.cues = {}
    return env


def shown_by_a_teacher(env):
    """The best action is the largest of the first two features. It errs 3 times in 10."""
    return marlkit.collect(lambda features: features[:, :2], env, 200, epsilon=0.6)


@pytest.mark.parametrize("learner", LEARNERS)
def test_an_agent_that_leaves_and_one_that_joins_both_learn(learner):
    data = shown_by_a_teacher(naming_the_cue)
    quick = {"steps": 600, "updates": 30, "lr": 0.02, "epochs": 2, "minibatches": 2}
    policy = learn(learner, naming_the_cue, data, shared=False, net="mlp", **quick)
    assert data.mean_return < 1.6
    assert marlkit.evaluate(policy, naming_the_cue).mean_return == 2


@pytest.mark.parametrize(
    ("learner", "gamma", "earned"),
    [("bcq", 0.9, 1), ("cql", 0.9, 1), ("icq", 0.9, 1), ("bcq", 0, 0.25)],
)
def test_offline_reward_after_a_death_credits_the_dead(learner, gamma, earned):
    """The last is the control: it cannot see later rewards."""
    data = recorded(DeathProbe, 300)
    policy = learn(learner, DeathProbe, data, updates=80, lr=0.01, target_rate=0.5, gamma=gamma)
    assert marlkit.evaluate(policy, DeathProbe).mean_return == earned


class Littered(copies.PettingZooCopies):
    """Leaves `litter` in the features of every agent that is `absent`, or else present."""

    def __init__(self, litter, absent):
        super().__init__(ObstacleCourse(), ObstacleCourse, 4)
        self.litter, self.absent = litter, absent

    def reset(self, seeds):
        return self.spoil(super().reset(seeds))

    def step(self, actions, copies):
        return self.spoil(super().step(actions, copies))

    def spoil(self, frame):
        frame.features[frame.masks.any(-1) != self.absent] += self.litter
        return frame


@pytest.mark.parametrize("learner", LEARNERS)
def test_what_stands_in_an_absent_slot_changes_no_weight(learner):
    clean, littered, control = (
        learn(learner, marlkit.PettingZooFace(partial(Littered, *litter), "Littered"))
        for litter in [(0, True), (1e6, True), (1, False)]
    )
    assert same_weights(clean, littered)
    assert not same_weights(clean, control)


def mixed_spaces():
    seen = {
        "dict": spaces.Dict(place=spaces.Discrete(4), speed=spaces.Box(-1, 1, (3,))),
        "discrete": spaces.Discrete(5, start=2),
        "image": spaces.Box(0, 255, (9, 9, 3), np.uint8),
    }
    chosen = {name: spaces.Discrete(count) for name, count in zip(seen, (2, 6, 1), strict=True)}
    return Scripted(dict.fromkeys(seen, (0, 3)), seen, chosen)


def only(*legal):
    return lambda env, agent: np.array(legal if agent == "a" else [1, 1], np.int8)


def one_legal_action(env, agent):
    return np.eye(2, dtype=np.int8)[env.rng.integers(2)]


CASES = {
    "mixed spaces": mixed_spaces,
    "one legal action": partial(Scripted, mask=one_legal_action),
    "an idle agent": partial(Scripted, mask=only(0, 0)),
    "no reward": partial(Scripted, reward=lambda *_: 0),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("learner", LEARNERS)
def test_weights_stay_finite_and_actions_legal_even_from_extreme_scores(learner, case):
    """`Scripted` itself refuses a padded or masked action."""
    env = CASES[case]
    policy = learn(learner, env, shared=learner != "qmix")
    assert is_finite(policy)
    for tower in policy.towers:
        tower.head.bias.data = torch.linspace(-3e38 / 2, 3e38 / 2, len(tower.head.bias))
    for episode in marlkit.collect(policy, env, 8):
        np.testing.assert_array_equal(episode.actions >= 0, episode.masks[:-1].any(-1))
        assert case != "an idle agent" or (episode.actions[:, 0] == marlkit.NO_ACTION).all()


@pytest.mark.parametrize("learner", LEARNERS)
def test_actions_that_start_at_minus_one_keep_their_names(learner):
    played = set()

    def mask(env, agent):
        return np.eye(3, dtype=np.int8)[env.steps % 3]

    def reward(agent, step, action):
        played.add((step, action))
        return 0.0

    env = Scripted({"a": (0, 3)}, None, {"a": spaces.Discrete(3, start=-1)}, None, mask, reward)
    policy = learn(learner, env)
    env.state = lambda: None
    assert play(env, policy.act)[1] == [{"a": -1}, {"a": 0}, {"a": 1}]
    assert played == {(1, -1), (2, 0), (3, 1)}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_millions_of_draws_find_the_one_legal_action_of_each_copy(trained, algorithm):
    kind, rng = find_algorithm(algorithm), np.random.default_rng(0)
    learner = kind(trained(algorithm), kind.Config())
    learner.progress = 0.25
    legal = rng.integers(3, size=(1_000_000, 2))
    masks = legal[..., None] == np.arange(3)
    scores = np.where(masks, np.float32(-np.inf), np.float32(3e38))
    np.testing.assert_array_equal(learner.explore(scores, masks, rng), legal)


def test_the_pretrained_value_of_one_a_step_passes_the_time_limit():
    env = partial(Scripted, {"a": (0, 99)}, see=lambda *_: [0, 0], limit=4)
    data = recorded(env)
    policy = learn("madt offline", env, data, gamma=0.75, updates=200, net="mlp")
    assert data.mean_return == 4
    assert policy.values(batch_of(data))[0, 0].item() == pytest.approx(4, abs=0.3)


def with_a_bad_state():
    env = Scripted()
    env.state = lambda: np.full(2, np.nan if env.steps == 2 else 0)
    return env


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            partial(Scripted, see=lambda a, t: [0, np.nan if (a, t) == ("b", 2) else 0]),
            "observation of agent 'b' at step 2 .* NaN",
        ),
        (
            partial(Scripted, see=lambda a, t: [0] * (2 + t)),
            r"observation of agent 'a' at step 1 .* \(3,\)",
        ),
        (partial(Scripted, reward=lambda *_: np.nan), "reward of agent 'a' at step 1"),
        (with_a_bad_state, "state at step 2 .* NaN"),
        (partial(Scripted, chosen={"a": spaces.Box(0, 1)}), "^Only discrete actions[^\n]*$"),
    ],
)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_training_stops_at_a_fault_and_names_it(algorithm, env, message):
    with pytest.raises(MarlkitError, match=message):
        learn(algorithm, env)


@pytest.mark.parametrize("learner", LEARNERS)
def test_reused_arrays_teach_what_fresh_ones_do(learner):
    array = np.zeros(2, np.float32)

    def reused(agent, step):
        array[:] = step
        return array

    fresh = learn(learner, partial(Scripted, see=lambda agent, step: [step, step]))
    assert same_weights(learn(learner, partial(Scripted, see=reused)), fresh)
    assert not same_weights(learn(learner, partial(Scripted, see=lambda *_: [3, 3])), fresh)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_copy_is_learned_from_with_its_own_randomness_and_state(algorithm):
    def env():
        made = Scripted({"a": (0, 3)}, see=lambda *_: made.rng.random(2), horizon=3)
        made.state = lambda: np.array([made.rng.bit_generator.state["state"]["inc"] % 2**20])
        return made

    batches = []

    class Watched(find_algorithm(algorithm)):
        def prepare(self, batch):
            batches.append(batch)
            return super().prepare(batch)

    marlkit.train(Watched, env, steps=24, width=8)
    firsts, states = batches[0].observation.features[:, 0], batches[0].states[:, :3, 0]
    assert len(firsts.unique(dim=0)) == len(states[:, 0].unique()) == 8
    # The generator's increment is fixed by the seed, so it tells the copies apart.
    assert (states == states[:, :1]).all()


def peak_bytes(work):
    """Of NumPy's arrays, which hold the episodes, and of Python's objects."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_huge_time_limit_costs_no_memory(learner):
    learn(learner, Scripted)
    assert peak_bytes(lambda: learn(learner, partial(Scripted, horizon=10**12))) < 2 << 20


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_memory_stops_growing_in_a_long_run(algorithm):
    """A step takes 64 kB, so keeping all 320 would take 20 MB, as the control does."""
    wide, seen = {"a": spaces.Box(0, 1, (8000,))}, np.zeros(8000, np.float32)
    env = partial(Scripted, {"a": (0, 4)}, wide, see=lambda *_: seen, horizon=4)
    run = partial(
        learn, algorithm, env, round_steps=16, batch_steps=16, width=2, epochs=1, minibatches=1
    )
    run(steps=1)
    assert peak_bytes(lambda: run(steps=320, buffer_steps=32, replay_ratio=0.1)) < 10 << 20
    if algorithm == "vdn":
        assert peak_bytes(lambda: run(steps=320, replay_ratio=0.1)) > 20 << 20


@pytest.mark.parametrize("learner", LEARNERS)
def test_an_endless_episode_is_cut_at_the_stated_limit(learner, monkeypatch):
    monkeypatch.setattr(copies, "DEFAULT_STEP_LIMIT", 20)
    with pytest.warns(UserWarning, match=r"cut at 20 steps.*horizon"):
        assert is_finite(learn(learner, partial(Scripted, {"a": (0, 10**9)})))


def sized(agents=2, features=3, actions=3):
    names = [f"agent_{slot}" for slot in range(agents)]
    return lambda: Scripted(
        dict.fromkeys(names, (0, 3)),
        dict.fromkeys(names, spaces.Box(0, 1, (features,))),
        dict.fromkeys(names, spaces.Discrete(actions)),
    )


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_policy_plays_where_it_has_room_and_elsewhere_gives_both_sizes(learner):
    policy = learn(learner, sized())
    assert marlkit.evaluate(policy, sized(1, 2, 2), 2).mean_return == 3
    for larger, message in [
        (sized(agents=4), "2 agents.* has 4"),
        (sized(features=5), "3 observation features.* has 5"),
        (sized(actions=6), "3 actions.* has 6"),
    ]:
        with pytest.raises(MarlkitError, match=f"room for {message}"):
            marlkit.evaluate(policy, larger)
