"""Snapshots are exact or refused, and declared reward floors hold."""

import os
import random
import threading
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils import EzPickle
from pettingzoo.utils import BaseParallelWrapper

import marlkit
from helpers import Scripted
from marlkit import MarlkitError
from marlkit.envs.keepers import Copying, Replaying
from marlkit.envs.pickling import Copier, WithheldError
from marlkit.envs.snapshots import verify_snapshots
from marlkit.testing import DeathProbe, MemoryProbe
from marlkit_wrappers.grid.traffic_junction import TrafficJunction

ONE = np.zeros(1, np.int64)
LENGTH = 20
RARE = [1] * 18 + [0]
"""No random path of the verification plays these actions."""


def legal_actions(frame, rng):
    drawn = (rng.random(frame.masks.shape) + frame.masks).argmax(-1)
    return np.where(frame.masks.any(-1), drawn, marlkit.NO_ACTION)


def over(frame):
    return frame.terminated | frame.truncated


@contextmanager
def verified(env, steps=None):
    with marlkit.open_env(env) as (team, _):
        verify_snapshots(team, 3, steps)
        yield team


def assert_branches_match_unbroken_runs(team, depth):
    """Grow a random tree as the search does, and then play its branches from a reset."""
    rng = np.random.default_rng(1)
    team.reset(ONE + 3)
    snapshots, paths = team.snapshot(ONE), [[]]
    for _ in range(depth):
        parents = rng.integers(len(paths), size=min(3, team.max_copies))
        actions = legal_actions(team.restore(snapshots[parents]), rng)
        frame = team.step(actions, np.arange(len(parents)))
        paths = [
            [*paths[parent], (actions[[row]], frame.select([row]))]
            for row, parent in enumerate(parents)
        ]
        if over(frame).any():
            break
        snapshots = team.snapshot(np.arange(len(parents)))
    for path in paths:
        team.reset(ONE + 3)
        for actions, frame in path:
            np.testing.assert_equal(vars(team.step(actions, ONE)), vars(frame))


def search_along(team, actions):
    """The return of one agent's `actions`, with a restore before each."""
    team.reset(ONE + 3)
    total = 0.0
    for action in actions:
        team.restore(team.snapshot(ONE))
        total += team.step(np.array([[action]]), ONE).rewards.sum()
    return total


class Walk(gymnasium.Env):
    """It shows its place. Subclasses hide state in `begin` and `pay`."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.played = []
        self.begin()
        return np.zeros(1), {}

    def step(self, action):
        self.played.append(action)
        reward = self.pay(action)
        return np.array([sum(self.played)]), reward, False, len(self.played) == LENGTH, {}

    def begin(self):
        pass


def walk(pay, begin=Walk.begin, **members):
    return type("Walker", (Walk,), {"pay": pay, "begin": begin} | members)


class InClass(Walk):
    def begin(self):
        InClass.total = 0

    def pay(self, action):
        InClass.total += action
        return InClass.total


class InGlobal(Walk):
    def begin(self):
        global _total
        _total = 0

    def pay(self, action):
        global _total
        _total += action
        return _total


def in_closure_of_class():
    played = []
    return walk(lambda self, action: played.append(action) or sum(played), lambda _: played.clear())


class InOwnClosure(Walk):
    def begin(self):
        played = []
        self.pay = lambda action: played.append(action) or sum(played) + len(self.played)


class Locked(Walk):
    def begin(self):
        self.lock = threading.Lock()

    def pay(self, action):
        with self.lock:
            return self.np_random.random()


class Forgetful(Walk, EzPickle):
    def __init__(self):
        EzPickle.__init__(self)

    def pay(self, action):
        return self.np_random.random()


class Rule(marlkit.PettingZooFace):
    def __init__(self):
        super().__init__(partial(TrafficJunction, 4), "Rule")

    def step(self, actions):
        return super().step({agent: 1 - action for agent, action in actions.items()})


def wrapped(name):
    return lambda: BaseParallelWrapper(marlkit.make_env(name))


def freeway(sticky):
    pytest.importorskip("ale_py")
    return gymnasium.make("ALE/Freeway-v5", obs_type="ram", repeat_action_probability=sticky)


@pytest.mark.parametrize("name", ["Checkers-v2", "Switch4-v0", "TrafficJunction10-v0"])
def test_built_in_snapshots_are_exact(name):
    with verified(name) as team:
        assert_branches_match_unbroken_runs(team, 30)


@pytest.mark.parametrize(
    ("env", "method"),
    [
        ("gymnasium/CartPole-v1", Copying),
        ("pettingzoo/mpe/simple_spread-v4", Copying),
        ("ma-gym/Checkers-v0", Copying),
        ("ma-gym/TrafficJunction4-v0", Copying),
        (partial(freeway, 0.0), Copying),
        (MemoryProbe, Copying),
        (DeathProbe, Copying),
        (partial(Scripted, {"a": (0, 4), "b": (2, 9)}), Copying),
        (wrapped("TrafficJunction4-v0"), Copying),
        (wrapped("smac-sim/3m"), Copying),
        (Rule, Copying),
        (Forgetful, Copying),
        (InOwnClosure, Copying),
        (InClass, Replaying),
        (InGlobal, Replaying),
        (in_closure_of_class(), Replaying),
        (Locked, Replaying),
        (partial(Scripted, snapshots="replay"), Replaying),
    ],
)
def test_third_party_snapshots_are_exact(env, method):
    if str(env).startswith("ma-gym") and not find_spec("ma_gym"):
        pytest.skip("needs ma-gym: run `make setup`")
    with verified(env, steps=12) as team:
        assert type(team.keeper) is method
        assert_branches_match_unbroken_runs(team, 25)


def test_an_emulator_with_sticky_actions_is_not_copied():
    copier = Copier()
    copy = copier.load(copier.dump(freeway(0.25)))
    with pytest.raises(WithheldError, match="ALEInterface"):
        copy.unwrapped.step(0)


@pytest.mark.parametrize("snapshots", [True, "replay"])
def test_an_instance_stays_usable_and_its_time_limit_is_restored(snapshots):
    env = Scripted({"a": (0, 99)}, horizon=4, snapshots=snapshots)
    with verified(env) as team:
        assert search_along(team, [0, 1, 0]) == 3
        late = team.snapshot(ONE)
        team.reset(ONE)
        early = team.snapshot(ONE)
        for snapshot, ends in ((late, True), (early, False), (late, True)):
            team.restore(snapshot)
            assert team.step(ONE[None], ONE).truncated[0] == ends
    assert not env.closed
    env.reset(seed=0)
    assert env.step({"a": 0})[1] == {"a": 1.0}


def test_snapshots_need_verification_and_belong_to_one_environment():
    with marlkit.open_env(MemoryProbe) as (team, _), verified(MemoryProbe) as other:
        team.reset(ONE)
        with pytest.raises(MarlkitError, match="verify_snapshots"):
            team.snapshot(ONE)
        verify_snapshots(team, 0)
        with pytest.raises(MarlkitError, match="another environment"):
            team.restore(other.snapshot(ONE))


@pytest.mark.parametrize("env", ["Switch2-v0", wrapped("Switch2-v0")])
def test_keys_are_equal_where_states_are(env):
    down_up, stay, down_stay = [[0, 4], [2, 4]], [[4, 4], [4, 4]], [[0, 4], [4, 4]]
    with verified(env) as team:
        team.reset(ONE)
        team.restore(team.snapshot(ONE).repeat(3))
        for actions in np.stack([down_up, stay, down_stay], 1):
            team.step(actions, np.arange(3))
        first, second, third = team.snapshot_keys(team.snapshot(np.arange(3)))
    assert first == second != third


def test_keys_leave_out_padding():
    team = TrafficJunction(4)
    team.reset(np.zeros(2, np.int64))
    snapshots = team.snapshot(np.arange(2))
    snapshots.view(np.uint8)[-1] ^= 0xFF
    assert len(set(team.snapshot_keys(snapshots))) == 1


_UNSEEDED = np.random.default_rng()
_VISITS = []


def rarely(generator):
    return float(generator.random() < 1e-12)


def count_episodes(self):
    self.episodes = getattr(self, "episodes", 0) + 1


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (walk(lambda *_: rarely(random)), "global random generator"),
        (walk(lambda *_: rarely(np.random)), "global random generator"),
        (walk(lambda *_: float(torch.rand(()) > 2)), "global random generator"),
        (walk(lambda *_: 0.0, lambda _: rarely(random)), r"reset\(seed\) does not set"),
        (walk(lambda *_: rarely(_UNSEEDED)), r"reset\(seed\) does not set"),
        (
            walk(
                lambda self, _: rarely(self.own),
                __init__=lambda self: setattr(self, "own", random.Random()),
            ),
            r"reset\(seed\) does not set",
        ),
        (walk(lambda *_: np.random.default_rng().random()), "from the system's entropy"),
        (walk(lambda *_: int.from_bytes(os.urandom(6))), "other `rewards` at step 1"),
        (walk(lambda self, _: self.episodes, count_episodes), "other `rewards` at step 1"),
        (walk(lambda *_: _VISITS.append(1) or 0.0), "from one episode to the next"),
        (partial(Scripted, snapshots=False, see=lambda *_: 1 / 0, state_size=1), "has no snap"),
        (marlkit.Copies(MemoryProbe, workers=2), "workers=0"),
        (marlkit.Copies(partial(Scripted, snapshots=False), workers=2), "environment has no snap"),
    ],
)
def test_what_cannot_be_exact_is_refused(env, cause):
    with pytest.raises(MarlkitError, match=cause) as caught, verified(env):
        pass
    assert "certify_expected_return" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_the_replay_on_request_allows_a_log():
    env = walk(lambda *_: _VISITS.append(1) or 1.0, metadata={"snapshots": "replay"})
    with verified(env) as team:
        assert search_along(team, [0, 1]) == 2


def set_flag(self):
    type(self).flag = True


def swallow_error(self):
    try:
        self.lock.locked()
    except Exception:
        return


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (set_flag, "class attribute"),
        (lambda _: _VISITS.append(1), "a global"),
        (lambda _: random.random(), "global random generator"),
        (swallow_error, "uses a lock"),
        (lambda self: self.cells.pop(), "uses a set"),
    ],
)
def test_hidden_state_that_verification_misses_stops_the_search(event, cause):
    def begin(self):
        self.lock, self.cells = threading.Lock(), {1, 2}

    def pay(self, action):
        if self.played == RARE:
            event(self)
        return 0.0

    with verified(walk(pay, begin)) as team:
        assert search_along(team, RARE[:-1]) == 0
        with pytest.raises(MarlkitError, match=cause):
            search_along(team, RARE)


def test_a_replay_that_goes_astray_stops_the_search():
    env = Scripted(snapshots="replay")
    with verified(env) as team:
        team.reset(ONE)
        saved = team.snapshot(ONE)
        env.see = lambda agent, step: np.ones(2)
        team.restore(saved)
        with pytest.raises(MarlkitError, match="another frame at step 0"):
            team.step(np.zeros((1, 2), np.int64), ONE)


class Tile:
    __slots__ = ("__dict__", "height")

    def __reduce__(self):
        return Tile, ()


WALL = Tile()


def test_a_copy_keeps_views_slots_and_what_hooks_drop():
    grid, records, tile = np.zeros((3, 4)).T, np.zeros(2, "i8,f8"), Tile()
    tile.height, tile.me = 2, tile
    copier = Copier()
    copies = copier.load(copier.dump((grid, grid[::-1, 1], records, records[1], tile)))
    new_grid, column, new_records, record, new_tile = copies
    column[0], record["f1"] = 7, 8
    assert (new_grid[3, 1], new_records["f1"][1], new_tile.height) == (7, 8, 2)
    assert new_tile.me is new_tile is not tile
    assert not grid.any()
    assert not records["f1"].any()


def test_a_copy_keeps_the_identity_of_a_global():
    env = walk(
        lambda self, _: float(self.cell is WALL and self.played == RARE),
        lambda self: setattr(self, "cell", WALL),
    )
    with verified(env) as team:
        assert type(team.keeper) is Copying
        assert search_along(team, RARE) == 1


@pytest.mark.parametrize("field", ["generator", "ages", "step"])
def test_a_snapshot_that_omits_a_field_is_refused(field):
    class Lossy(TrafficJunction):
        def snapshot(self, copies):
            snapshots = super().snapshot(copies)
            snapshots[field] = 0
            return snapshots

    with pytest.raises(MarlkitError, match=r"gave other `\w+` at step \d+\. certify_expected"):
        verify_snapshots(Lossy(10, max_steps=30), 0)


def test_keys_that_confuse_states_are_refused():
    team = TrafficJunction(4)
    team.snapshot_keys = lambda snapshots: [step.tobytes() for step in snapshots["step"]]
    with pytest.raises(MarlkitError, match="An equal key"):
        verify_snapshots(team, 0)


@pytest.mark.parametrize(
    ("name", "options", "slack"),
    [
        ("Checkers-v0", {}, 0),
        ("Checkers-v0", {"step_cost": 3.0}, 0),
        ("Switch4-v0", {}, 0),
        ("Switch2-v0", {"step_cost": 9.0}, 9),
        ("TrafficJunction4-v0", {"collision_reward": 2.0, "max_steps": 7}, 0),
        ("TrafficJunction10-v0", {"step_cost": 0.5}, 100),
        ("TrafficJunction10-v0", {"step_cost": -1.0, "max_steps": 30}, 300),
        ("smac-sim/2s3z", {}, 0),
        ("smac-sim/MMM", {}, 0),
    ],
)
def test_random_play_never_undercuts_the_floor(name, options, slack):
    env, rng = marlkit.make_env(name, **options), np.random.default_rng(0)
    team, copies, least = env.team, np.arange(16 if "/" in name else 256), np.inf
    frame = team.reset(copies)
    while len(copies):
        frame = team.step(legal_actions(frame, rng), copies)
        least = min(least, frame.rewards.sum(-1).min())
        copies, frame = copies[~over(frame)], frame.select(~over(frame))
    assert team.least_reward <= least <= team.least_reward + slack + 1e-9
    assert env.metadata["least_reward"] == team.least_reward


def declaring(env, floor):
    env.metadata = env.metadata | {"least_reward": floor}
    return env


Floored = walk(lambda *_: -1.0, metadata={"least_reward": -1.5})


@pytest.mark.parametrize(
    ("env", "floor"),
    [
        (Scripted, None),
        (partial(Scripted, least_reward=np.float32(-2)), -2),
        (lambda: gymnasium.wrappers.TimeLimit(Floored(), 5), -1.5),
        (lambda: gymnasium.wrappers.TransformReward(Floored(), lambda reward: 9 * reward), None),
        (wrapped("Checkers-v0"), None),
        (Rule, None),
        (lambda: declaring(wrapped("Checkers-v0")(), -20), -20),
        (marlkit.Copies(Floored, workers=1), -1.5),
    ],
)
def test_a_floor_does_not_pass_through_what_may_change_rewards(env, floor):
    with marlkit.open_env(env) as (team, _):
        assert team.least_reward == floor


@pytest.mark.parametrize(("floor", "cause"), [(2.5, "earned 2.0 at step 1"), (np.nan, "not valid")])
def test_a_wrong_floor_is_refused(floor, cause):
    with pytest.raises(MarlkitError, match=cause), verified(Scripted(least_reward=floor)):
        pass
