"""Random teams, spaces, masks and lifetimes. The environment refuses any illegal action."""

import copy

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import marlkit
from helpers import NETS, Scripted, play
from marlkit.data.shards import check_shard
from marlkit.testing import check_env
from stages import LEARNERS, is_finite, learn

SIZES = st.lists(st.integers(1, 3), min_size=1, max_size=2)
DISCRETE = st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2))
ARRAYS = st.one_of(
    SIZES.map(lambda shape: spaces.Box(-5, 5, shape)),
    st.just(spaces.Box(0, 255, (6, 5, 2), np.uint8)),
    DISCRETE,
    SIZES.map(spaces.MultiDiscrete),
    SIZES.map(spaces.MultiBinary),
)
OBSERVED = st.recursive(
    ARRAYS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("xyz"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=3,
)
CHOSEN = DISCRETE | SIZES.map(lambda counts: spaces.MultiDiscrete(counts, start=[-1] * len(counts)))


@st.composite
def environments(draw):
    """A factory. One agent is there throughout, though its mask may leave it idle."""
    names = draw(st.lists(st.sampled_from(["a", "b", "a_10", 2]), min_size=1, unique=True))
    length = draw(st.integers(1, 5))
    births = {name: draw(st.integers(0, length)) for name in names}
    lifetimes = {name: (born, born + draw(st.integers(1, 3))) for name, born in births.items()}
    lifetimes[draw(st.sampled_from(names))] = (0, length)
    observed, chosen = ({name: draw(kind) for name in names} for kind in (OBSERVED, CHOSEN))
    legal_share = draw(st.sampled_from([1, 0.8, 0.4]))
    scale = draw(st.sampled_from([1.0, 0.0, -1e4, 1e-6]))
    ending = {"limit": draw(st.none() | st.integers(1, 5)), "shared_reward": draw(st.booleans())}
    return lambda: Masked(lifetimes, copy.deepcopy(observed), chosen, legal_share, scale, **ending)


class Masked(Scripted):
    """Publishes random masks in the observations: one for each entry of an action."""

    def __init__(self, lifetimes, observed, chosen, legal_share, scale, **ending):
        super().__init__(lifetimes, observed, chosen, self.show, reward=self.pay, **ending)
        self.legal_share, self.scale, self.masks = legal_share, scale, {}

    def show(self, agent, step):
        space = self.action_spaces[agent]
        is_single = isinstance(space, spaces.Discrete)
        masks = self.masks[agent] = tuple(
            (self.rng.random(count) < self.legal_share).astype(np.int8)
            for count in ([space.n] if is_single else space.nvec)
        )
        seen = self.observation_spaces[agent].sample()
        return {"observation": seen, "action_mask": masks[0] if is_single else masks}

    def pay(self, agent, step, action):
        if action is None:
            return 0.0
        masks, entries = self.masks[agent], np.ravel(action - self.action_spaces[agent].start)
        if all(mask.any() for mask in masks):
            assert all(mask[entry] for mask, entry in zip(masks, entries, strict=True))
        return self.scale * (1 + entries.sum())


def is_windowed(options):
    return options["net"] == "transformer"


NETWORKS = st.fixed_dictionaries(
    {
        "net": st.sampled_from(NETS),
        "shared": st.booleans(),
        "state": st.booleans(),
        "previous_action": st.booleans(),
        "context": st.integers(1, 3),
        "noise": st.sampled_from([0, 0.1]),
    }
).map(lambda options: {k: v for k, v in options.items() if k != "context" or is_windowed(options)})


@pytest.mark.parametrize("learner", LEARNERS)
@settings(max_examples=5)
@given(make=environments(), network=NETWORKS, seed=st.integers(0, 99))
def test_every_stage_runs_and_plays_legally(learner, make, network, seed):
    env = marlkit.Copies(make, copies=3)
    policy = learn(learner, env, width=4, round_steps=12, replay_ratio=1, **network)
    assert is_finite(policy)

    data = marlkit.collect(policy, env, 4, seed)
    for shard in data.shards:
        check_shard(data.spec, shard.arrays)
    student = marlkit.pretrain("madt", data, updates=1, width=4, **network)
    assert is_finite(marlkit.finetune(student, env, steps=4, epochs=1, minibatches=1))

    if not policy.reads_state:
        by_hand = make()
        by_hand.state = lambda: None
        total, played = play(by_hand, policy.act, seed)
        evaluation = marlkit.evaluate(policy, env, 1, seed)
        assert len(played) == evaluation.mean_length
        assert data.spec.shared_reward or total == pytest.approx(evaluation.mean_return)

    smoothed = marlkit.SmoothedPolicy(policy, samples=20, votes=3, seed=0)
    certificate = smoothed.certify(env, seed)
    assert certificate.episode_return == marlkit.evaluate(smoothed, env, 1, seed).mean_return
    assert certificate.radius >= 0


@settings(max_examples=12)
@given(environments())
def test_the_checker_finds_no_fault_where_there_is_none(make):
    check = check_env(make, episodes=3)
    nobody_acts = check["masks"].detail.startswith("No agent")
    assert check.topics("failed") == ["masks"] * nobody_acts


def test_control_the_environment_refuses_a_masked_action():
    env = Masked({"a": (0, 2)}, {}, {"a": spaces.MultiDiscrete([2, 2])}, 1, 1.0)
    env.reset(seed=0)
    env.masks["a"][1][0] = 0
    with pytest.raises(AssertionError):
        env.step({"a": np.array([0, 0])})
