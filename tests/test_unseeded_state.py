"""`certify_return` refuses state that `reset(seed)` does not set, unless no episode uses it."""

import cmath
import importlib
import math
import random
import re
from functools import cached_property, partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from torch import Generator, rand

import marlkit
from marlkit import MarlkitError, SmoothedPolicy
from marlkit.core.env import ABORTED
from marlkit.envs.outside import OutsideState
from marlkit.envs.state_graph import StateGraph
from marlkit.envs.taint import Tainted
from marlkit.envs.unseeded import SAMPLING_LIMITS
from oracles import Game, one_choice, sign

ACTIONS = (1, 0, 0, 1, 1, 0, 1, 0, 0, 0, 1, 1)
STRATEGIES = pytest.mark.parametrize("snapshots", [True, "replay"])


@pytest.fixture(autouse=True)
def limit_sampling(monkeypatch):
    monkeypatch.setitem(SAMPLING_LIMITS, False, (2, math.inf))
    monkeypatch.setitem(SAMPLING_LIMITS, True, (20, math.inf))


def do_nothing(env):
    pass


class Sequence(gymnasium.Env):
    """It shows the next of ACTIONS, and any other terminates. Random play never completes it."""

    def __init__(self, pay, init=do_nothing, reset=do_nothing, step=do_nothing, snapshots=True):
        self.observation_space, self.action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
        self.metadata = {"horizon": len(ACTIONS), "snapshots": snapshots}
        self.pay, self.on_reset, self.on_step = pay, reset, step
        init(self)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.index = 0
        self.on_reset(self)
        return self.observe(), {}

    def step(self, action):
        is_correct = action == ACTIONS[self.index]
        self.index += 1
        self.on_step(self)
        is_complete = is_correct and self.index == len(ACTIONS)
        reward = self.pay(self) if is_complete else 0.0
        return self.observe(), reward, bool(is_complete or not is_correct), False, {}

    def observe(self):
        return np.float32([2 * ACTIONS[self.index % len(ACTIONS)] - 1])


def certify_bound(env, radius=0.1):
    smoothed = SmoothedPolicy(sign, samples=200, votes=101, seed=0)
    return smoothed.certify_return(env, [radius]).bounds[radius]


def assign(compute_value):
    return lambda env: setattr(env, "value", compute_value())


def increment(env):
    env.value += 1


def pay_rarely(number):
    """Replays of the witness agree, so only the state shows the dependence."""
    return float(number > 1e-9)


def select_level(env):
    increment(env)
    env.is_hard = env.value > 10**6


def pay_until_mastered(env):
    increment(env)
    return float(env.value < 1000)


def create_closure():
    generator = np.random.default_rng()
    return lambda: generator.random()


def draw_once_from_seed(env):
    env.value = env.value or [env.np_random.random()]


def draw_from_value(env):
    return pay_rarely(env.value.random())


def call_value(env):
    return pay_rarely(env.value())


ZERO = assign(lambda: 0)
UNSEEDED = {
    "Generator": (draw_from_value, assign(np.random.default_rng)),
    "RandomState seeded once": (draw_from_value, assign(lambda: np.random.RandomState(1))),
    "Random": (draw_from_value, assign(random.Random)),
    "torch": (lambda env: pay_rarely(rand(1, generator=env.value)), assign(Generator)),
    "bound method": (call_value, assign(lambda: random.Random().random)),
    "closure": (call_value, assign(create_closure)),
    "tuple": (lambda env: pay_rarely(env.value[0].random()), assign(lambda: (random.Random(),))),
    "space": (lambda env: 1.0 + 0 * env.action_space.sample(),),
    "generator of a step": (lambda _: pay_rarely(np.random.default_rng().random()),),
    "drawn from in reset": (
        lambda env: env.prize,
        assign(np.random.default_rng),
        lambda env: setattr(env, "prize", draw_from_value(env)),
    ),
    "goal of a reset": (
        lambda env: pay_rarely(env.value),
        do_nothing,
        assign(lambda: random.Random().random()),
    ),
    "curriculum": (lambda env: float(not env.is_hard), ZERO, select_level),
    "step counter": (lambda env: float(env.value < 10**6), ZERO, do_nothing, increment),
    "success counter": (pay_until_mastered, ZERO),
}


@STRATEGIES
@pytest.mark.parametrize("name", UNSEEDED)
def test_unseeded_state_is_refused(name, snapshots):
    with pytest.raises(MarlkitError, match=r"in reset\(\), from the seed"):
        certify_bound(Sequence(*UNSEEDED[name], snapshots=snapshots))


def test_control_a_search_without_taint_certifies_an_unseeded_generator(monkeypatch):
    monkeypatch.setattr(StateGraph, "find_differences", lambda *_: ())
    assert certify_bound(Sequence(*UNSEEDED["Generator"])) == 1


@STRATEGIES
@pytest.mark.parametrize(
    "hooks",
    [
        (assign(lambda: np.random.default_rng().random(3)),),
        (assign(lambda: np.random.rand(3)),),
        (assign(lambda: None), draw_once_from_seed),
    ],
)
def test_a_value_that_differs_between_instances_is_refused_for_a_factory(hooks, snapshots):
    factory = partial(Sequence, lambda env: pay_rarely(env.value[0]), *hooks, snapshots=snapshots)
    with pytest.raises(MarlkitError, match=r"uses `env\.env\.value`"):
        certify_bound(factory)
    assert certify_bound(factory()) == 1


def test_a_flag_that_only_a_new_instance_lacks_is_refused():
    def pay_after_first_success(env):
        reward, env.value = float(env.value is not None), []
        return reward

    with pytest.raises(MarlkitError, match="and 0 in a new instance"):
        certify_bound(partial(Sequence, pay_after_first_success, assign(lambda: None)))


def test_a_counter_that_only_an_attack_reaches_is_refused():
    class Ambiguous(Sequence):
        """The last observation is near the policy's boundary, and a mistake there is counted."""

        def observe(self):
            return super().observe() * (0.05 if self.index == len(ACTIONS) - 1 else 1)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            if self.index == len(ACTIONS) and not reward:
                reward = pay_until_mastered(self) - 1
            return observation, reward, *rest

    with pytest.raises(MarlkitError, match=r"uses `env\.env\.value`"):
        certify_bound(Ambiguous(lambda _: 1.0, ZERO))


TORCH_GENERATOR, PYTHON_GENERATOR = Generator(), random.Random()
EPISODE_COUNTS = [0]


def count_episode(env):
    EPISODE_COUNTS[0] += 1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Sequence(lambda _: pay_rarely(rand(1, generator=TORCH_GENERATOR))), "a global"),
        (Sequence(lambda _: pay_rarely(PYTHON_GENERATOR.random()), snapshots="replay"), "a global"),
        (Sequence(lambda _: 1.0, reset=count_episode), "from one episode to the next"),
    ],
)
def test_unseeded_state_in_a_global_is_refused(env, message):
    with pytest.raises(MarlkitError, match=message):
        certify_bound(env)


class Instrumented(Sequence):
    """It has statistics, caches and unused generators, and pays from its seeded generator."""

    def __init__(self, snapshots):
        super().__init__(Instrumented.pay, step=Instrumented.record, snapshots=snapshots)
        self.unused, self.identifier = random.Random(), np.random.default_rng().random()
        self.step_count, self.visits, self.log, self.cache = 0, np.zeros(13), [], {}
        self.action_space.sample()

    @cached_property
    def scale(self):
        return 2.0

    def record(self):
        self.step_count += 1
        self.visits[self.index] += np.float64(1)
        self.log.append(f"step {self.step_count:d}")
        self.cache.setdefault(self.index, np.ones(1))

    def pay(self):
        self.last_success = self.step_count
        return self.scale * self.cache[1][0] * self.np_random.random()


@STRATEGIES
def test_harmless_state_is_certified_and_the_instance_stays_usable(snapshots):
    env, expected = Instrumented(snapshots), 2 * np.random.default_rng(0).random()
    assert certify_bound(partial(Instrumented, snapshots)) == certify_bound(env) == expected
    assert not any(isinstance(value, Tainted) for value in vars(env).values())
    assert env.step_count == len(env.log) == env.visits.sum() > 0


def create_team(pay, init=do_nothing, reset=do_nothing):
    """A TeamEnv whose 12 steps show 1, and whose last reward comes from outside its snapshots."""
    leads_to = [[-1, state + 1] for state in range(11)] + [[-1, -1]]

    class Team(Game):
        def reset(self, seeds):
            reset(self)
            return super().reset(seeds)

        def step(self, actions, copies):
            is_complete = (self.places[copies, 0] == 11) & (actions[:, 0] == 1)
            frame = super().step(actions, copies)
            if is_complete.any():
                frame.rewards[is_complete] = pay(self)
            return frame

    def build():
        team = Team([[[1, 0]]] * 12, [[0, 0]] * 12, leads_to, 12)
        init(team)
        return team

    return marlkit.PettingZooFace(build, "team")


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        *((UNSEEDED[name], r"uses `env\.value`") for name in ("Generator", "torch", "curriculum")),
        ((lambda env: pay_rarely(env.value), assign(random.random)), r"uses `env\.value`"),
        (UNSEEDED["generator of a step"], "entropy"),
        ((lambda _: pay_rarely(random.random()),), "global random generator"),
    ],
)
def test_unseeded_state_of_a_team_env_is_refused(hooks, message):
    with pytest.raises(MarlkitError, match=message):
        certify_bound(create_team(*hooks))


def test_a_property_that_marlkit_caches_on_the_spec_is_not_unseeded_state(trained):
    smoothed = SmoothedPolicy(trained("mappo"), samples=300, votes=11, seed=0)
    certificate = smoothed.certify_return("Switch2-v0(max_steps=2)", [0.01])
    assert certificate.bounds[0.01] == pytest.approx(-0.4)


def test_a_team_env_may_count_its_episodes():
    assert certify_bound(create_team(lambda _: 3.0, ZERO, increment)) == 3


@pytest.mark.parametrize(
    "name",
    [
        "pettingzoo/mpe/simple_spread-v4(max_cycles=2)",
        "pettingzoo/classic/tictactoe-v3",
        "gymnasium/rware:rware-tiny-2ag-v2(max_steps=2)",
    ],
)
def test_third_party_environments_use_no_unseeded_state(name, monkeypatch):
    monkeypatch.setitem(SAMPLING_LIMITS, True, (2, math.inf))
    with marlkit.open_env(name) as (team, _):
        action_count = team.spec.actions

    def prefer_last_action(features):
        return features.new_tensor(range(action_count)).expand(len(features), -1)

    smoothed = SmoothedPolicy(prefer_last_action, samples=100)
    certificate = smoothed.certify_return(name, [0.01], horizon=9)
    expected = marlkit.evaluate(prefer_last_action, name, 1).mean_return
    assert certificate.bounds[0.01] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("won", ABORTED, "aborted an episode at step 1"),
        ("rewards", math.nan, "not a finite number"),
        ("rewards", math.inf, "not a finite number"),
    ],
)
def test_a_path_without_a_return_is_refused(field, value, message):
    game = one_choice([0.01, 0], [0, -1])
    play_step = game.step

    def step(actions, copies):
        frame = play_step(actions, copies)
        getattr(frame, field)[actions[:, 0] == 0] = value
        return frame

    game.step = step
    with pytest.raises(MarlkitError, match=message):
        certify_bound(game.face())


def test_a_team_env_cannot_declare_a_floor_of_nan():
    game = one_choice([1, 0], [0, 1])
    game.least_reward = math.nan
    with pytest.raises(MarlkitError, match="least_reward=nan"):
        certify_bound(game.face())


@STRATEGIES
def test_objects_that_pickle_cannot_name_are_shared(snapshots, monkeypatch):
    monkeypatch.setattr(cmath.phase, "__module__", "not_importable")
    values = cmath.phase, re.compile("a"), tuple[int, ...], str.upper

    def pay(env):
        return env.value[0](-1) * bool(env.value[1].match("a"))

    assert (
        certify_bound(partial(Sequence, pay, assign(lambda: values), snapshots=snapshots))
        == math.pi
    )


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_library_outside_site_packages_is_not_user_code(tmp_path, monkeypatch, is_installed):
    name = f"counting_{is_installed}"
    (tmp_path / f"{name}.py").write_text("CALLS = []\ndef record(): CALLS.append(1)\n")
    if is_installed:
        (metadata_directory := tmp_path / f"{name}-1.dist-info").mkdir()
        (metadata_directory / "RECORD").write_text(f"{name}.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(globals(), "library", importlib.import_module(name))
    outside = OutsideState(Sequence(lambda _: library.record()))  # noqa: F821
    before = outside.digest()
    library.record()  # noqa: F821
    assert (outside.digest() == before) == is_installed
