"""Scores and certificates come from seeds that no learner draws."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import marlkit
from helpers import Scripted
from marlkit import SmoothedPolicy
from marlkit.learning.seeds import RANGE_SIZE, SeedRange
from oracles import sign


@given(st.integers(0, 2**63 - 1), st.sampled_from(SeedRange), st.integers(1, 50))
def test_derived_seeds_stay_in_range_and_extend_with_count(seed, seed_range, count):
    seeds = seed_range.derive_seeds(seed, count)
    assert set(seeds // RANGE_SIZE) == {seed_range}
    assert seeds.max() < 2**31
    assert seed_range.derive_seeds(seed, count + 5)[:count].tolist() == seeds.tolist()


@pytest.mark.parametrize("seed", [0, 1, 7])
def test_held_out_seeds_avoid_seeds_of_version_1_datasets(seed):
    recorded = np.random.default_rng(seed).integers(1 << 32, size=1000)
    for seed_range in (SeedRange.EVALUATION, SeedRange.CERTIFICATION):
        assert not set(seed_range.derive_seeds(seed, 1000) % RANGE_SIZE) & set(recorded >> 3)


class SeedLoggingEnv(Scripted):
    def __init__(self, seeds):
        super().__init__(see=lambda *_: [0.1, 0], least_reward=0.0, horizon=3, state_size=4)
        self.seeds = seeds

    def reset(self, seed=None, options=None):
        self.seed = seed
        return super().reset(seed, options)

    def step(self, actions):
        self.seeds.add(self.seed)
        return super().step(actions)

    def state(self):
        return np.zeros(4)


def log_seed_ranges(function):
    seeds = set()
    function(lambda: SeedLoggingEnv(seeds))
    return {SeedRange(seed // RANGE_SIZE).name for seed in seeds}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda env: marlkit.train("vdn", env, steps=30, width=8), {"TRAINING"}),
        (
            lambda env: marlkit.train("mappo", env, steps=30, width=8, evaluations=1),
            {"TRAINING", "VALIDATION"},
        ),
        (lambda env: marlkit.collect(sign, env, episodes=5), {"TRAINING"}),
        (lambda env: marlkit.evaluate(sign, env, episodes=5), {"EVALUATION"}),
        (lambda env: marlkit.attack(sign, env, 0.1, episodes=5, iterations=1), {"EVALUATION"}),
        (
            lambda env: SmoothedPolicy(sign, votes=1).certify_expected_return(env, episodes=5),
            {"CERTIFICATION"},
        ),
    ],
)
def test_each_function_plays_its_own_seed_range(function, expected):
    assert log_seed_ranges(function) == expected


class PasswordEnv(Scripted):
    """The observation identifies the seed, and says nothing else about the rewarded action."""

    def __init__(self):
        super().__init__(
            {"a": (0, 1)},
            {"a": spaces.Box(-1, 1, (32,))},
            see=lambda *_: self.rng.choice([-1, 1], 32),
            reward=lambda agent, step, action: float(action == self.rng.integers(2)),
            least_reward=0.0,
        )


class FixedGeneratorEnv(PasswordEnv):
    def __init__(self):
        super().__init__()
        generator = np.random.default_rng(0)
        self.see = lambda *_: generator.choice([-1, 1], 32)


class UnseedableEnv(PasswordEnv):
    def reset(self):
        return super().reset()


@pytest.mark.filterwarnings("ignore:.*seed")
@pytest.mark.parametrize(
    ("env", "message"),
    [(FixedGeneratorEnv, "same episodes from different seeds"), (UnseedableEnv, "takes no seed")],
)
def test_expected_return_refuses_env_that_ignores_seeds(env, message):
    with pytest.raises(marlkit.MarlkitError, match=message):
        SmoothedPolicy(sign, votes=1).certify_expected_return(env, episodes=200)


def test_policy_that_memorized_its_dataset_is_certified_at_chance_level(monkeypatch):
    data = list(marlkit.collect(lambda x: x[:, :2], PasswordEnv, episodes=300))
    keys = torch.tensor(np.array([episode.features[0, 0] for episode in data]))
    labels = torch.tensor([int(episode.actions[0, 0] == episode.rewards[0]) for episode in data])

    def look_up_action(features):
        return torch.eye(2)[labels[(features @ keys.T).argmax(-1)]]

    def compute_bound():
        smoothed = SmoothedPolicy(look_up_action, votes=1, seed=0)
        return smoothed.certify_expected_return(PasswordEnv, [0], episodes=300).bounds[0]

    assert 0.3 < compute_bound() < 0.5
    # The control: on the dataset's own seeds, the bound is far above the true mean of 0.5.
    derive_seeds = SeedRange.derive_seeds
    monkeypatch.setattr(
        SeedRange, "derive_seeds", lambda _, *args: derive_seeds(SeedRange.TRAINING, *args)
    )
    assert compute_bound() > 0.85
