"""`check_env` passes the built-in environments, and finds one planted fault at a time."""

import copy
import json
import random
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import marlkit
from helpers import Scripted
from marlkit import AgentSpec, Frame, MarlkitError, Part, TeamSpec
from marlkit.core.registry import environment_names
from marlkit.testing import MaskProbe, ObstacleCourse, check_env

BUILT_IN = [name for name in environment_names()[0] if "/" not in name or "smac-sim/" in name]
sound = partial(Scripted, {"a": (0, 9), "b": (0, 2)}, limit=4, horizon=4)


def verdicts(check):
    return {f.topic: f.status for f in check.findings if f.status in ("failed", "warning")}


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_environment_passes(name):
    check = check_env(name, episodes=2, max_steps=3 if "smac-sim" in name else 100)
    assert (check.passed, check.subject, check["snapshots"].status) == (True, name, "ok")


def test_the_figures_are_those_of_the_environment_and_its_recordings():
    check = check_env(ObstacleCourse)
    assert verdicts(check) == {}
    assert (check.agents, check.features, check.actions, check.horizon) == (3, 5, 4, 6)
    assert "fell idle 8 times, and joined or came back 8 times" in check["deaths"].detail
    assert "observations joined: 15 features" in check["state"].detail
    assert "by copying" in check["snapshots"].detail
    episode = marlkit.collect(marlkit.train("vdn", ObstacleCourse, steps=1), ObstacleCourse, 1)[0]
    stored = [array for array in vars(episode).values() if isinstance(array, np.ndarray)]
    assert check.bytes_per_step == sum(array[0].nbytes for array in stored)
    assert json.loads(check.to_json())["findings"][0] == vars(check["spaces"])
    assert "forbid 25.0%" in check_env(MaskProbe)["masks"].detail
    assert "own: 96 features" in check_env("Checkers-v0", 1, max_steps=2)["state"].detail


def changed(**members):
    """A factory of the sound environment with other methods."""
    kind = type("Changed", (Scripted,), members)
    return partial(kind, *sound.args, **sound.keywords)


def ignores_the_seed(env, seed=None, options=None):
    return Scripted.reset(env, None)


def remembers_episodes(env, seed=None, options=None):
    env.resets = getattr(env, "resets", 0) + 1
    return Scripted.reset(env, seed + env.resets)


def rolls_a_global_die(env, actions):
    random.random()
    return Scripted.step(env, actions)


def refuses_action_1(agent, step, action):
    if action == 1:
        raise ValueError("[bold]not now")
    return 1.0


def seeing(space):
    """Each copy samples from a space of its own."""
    return lambda: sound(observed={"a": copy.deepcopy(space)})


FAULTS = {
    "NaN": (partial(sound, see=lambda a, t: [0, np.nan if t == 3 else 0]), "play", "'a' at step 3"),
    "shape": (partial(sound, see=lambda a, t: [0, 0, 0]), "play", r"\(3,\)"),
    "no mask": (partial(sound, reward=refuses_action_1), "play", r"in refuses.*\[bold\]not now"),
    "short step": (changed(step=lambda *x: Scripted.step(*x)[:3]), "play", r"step\(\) .* 3 values"),
    "crash": (changed(state=lambda env: 1 / 0), "spaces", "ZeroDivisionError"),
    "unseeded": (changed(reset=ignores_the_seed), "repeatability", "`features` at step 0"),
    "carry-over": (changed(reset=remembers_episodes), "repeatability", "`features` at step 0"),
    "shared generator": (partial(sound, observed={"a": spaces.Box(0, 1)}), "repeatability", "step"),
    "global": (changed(step=rolls_a_global_die), "snapshots", "global random generator"),
    "floor": (partial(sound, least_reward=1.5), "rewards", "from 1 to 2.* of 1.5"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_own_topic_and_gets_a_fix(fault):
    env, topic, detail = FAULTS[fault]
    check = check_env(env, episodes=3)
    assert (check.passed, verdicts(check)) == (False, {topic: "failed"})
    assert re.search(detail, check[topic].detail)
    assert check[topic].fix
    assert check.summary().endswith(f"failed: {topic}.")


def test_masks_that_allow_nothing_fail():
    check = check_env(partial(sound, mask=lambda env, agent: np.zeros(2)))
    assert check.topics("failed") == ["masks"]


def blank_at_the_limit(env, agent):
    return np.full(2, env.steps < 4)


DOUBTS = {
    "time-out as termination": (partial(Scripted, {"a": (0, 4)}), "time-outs", "exactly step 4"),
    "endless": (partial(Scripted, {"a": (0, 10**9)}), "time-outs", "stopped 3 at step 10"),
    "blank time-out": (partial(sound, mask=blank_at_the_limit), "time-outs", "left no agent"),
    "stale state": (changed(state=lambda env: np.ones(3)), "state", "never changed"),
    "no reward": (partial(sound, reward=lambda *_: 0), "rewards", "always 0"),
    "never acts": (partial(Scripted, {"a": (0, 9), "b": (7, 9)}, limit=4), "deaths", "'b' never"),
    "hidden mask": (
        seeing(spaces.Dict(move_mask=spaces.MultiBinary(2))),
        "masks",
        "'move_mask'",
    ),
    "mask method": (changed(legal_moves=lambda env: [0]), "masks", "legal_moves() is ignored"),
    "mask in the info": (
        changed(reset=lambda env, seed: (Scripted.reset(env, seed)[0], {"a": {"mask": [1, 0]}})),
        "masks",
        "'mask' in the info",
    ),
    "large": (seeing(spaces.Box(0, 1, (2000,))), "memory", "2 GiB holds"),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_what_may_be_meant_is_a_warning(doubt):
    env, topic, detail = DOUBTS[doubt]
    check = check_env(env, episodes=3, max_steps=10)
    assert (check.passed, verdicts(check)) == (True, {topic: "warning"})
    assert detail in check[topic].detail
    assert check[topic].fix


def test_control_the_sound_environment_has_neither_and_may_do_without_snapshots():
    assert verdicts(check_env(sound, episodes=3)) == verdicts(check_env(sound(), 3)) == {}
    assert "replaying" in check_env(partial(sound, snapshots="replay"), 1)["snapshots"].detail
    check = check_env(partial(sound, snapshots=False), 1)
    assert (check.passed, check.topics("skipped")) == (True, ["snapshots"])


class Counter(marlkit.TeamEnv):
    """Shows the step number until time runs out."""

    spec = TeamSpec((AgentSpec("a", (Part((1,)),), 2), AgentSpec("b", (Part((1,)),), 1)), 1, 4)
    limit = 4

    def reset(self, seeds):
        return self.restore(np.zeros(len(seeds), np.int64))

    def step(self, actions, copies):
        self.steps[copies] += 1
        return self.show(self.steps[copies])

    def snapshot(self, copies):
        return self.steps[copies]

    def restore(self, snapshots):
        self.steps = snapshots.copy()
        return self.show(self.steps)

    def show(self, steps):
        frame = Frame.blank(self.spec, len(steps))
        frame.features[:, 0, 0] = frame.states[:, 0] = frame.rewards[:, 0] = steps
        frame.masks[:] = [[True, True], [True, False]]
        frame.truncated[:] = steps == self.limit
        return frame


def spoiled(field, spoil):
    def show(env, steps):
        frame = Counter.show(env, steps)
        return replace(frame, **{field: spoil(getattr(frame, field))})

    return {"show": show}


@pytest.mark.parametrize(
    ("members", "topic", "detail"),
    [
        ({}, None, None),
        (spoiled("features", lambda x: x.astype(float)), "play", "`features` at step 0 is float64"),
        (spoiled("states", lambda x: x * np.nan), "play", "`states` at step 0 holds NaN"),
        (spoiled("masks", np.ones_like), "play", "'b' at step 0 allows more than its 1"),
        (spoiled("won", lambda x, kept={}: kept.setdefault(len(x), x)), "play", "reuses"),
        ({"limit": 6}, "time-outs", "ran past the limit"),
        ({"snapshot": lambda env, copies: env.steps[copies] // 2}, "snapshots", "gave other"),
    ],
)
def test_a_batched_environment_is_held_to_its_contract(members, topic, detail):
    check = check_env(marlkit.PettingZooFace(type("Faulty", (Counter,), members), "Counter"))
    assert verdicts(check) == ({topic: "failed"} if topic else {})
    assert not topic or detail in check[topic].detail


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Checker-v0", {}, "Did you mean 'Checkers-v0'"),
        (partial(sound, chosen={"a": spaces.Box(0, 1)}), {}, "Only discrete actions"),
        (sound, {"episodes": 0}, "episodes=0"),
        (sound, {"max_steps": 10**6}, "limited to 1,000,000"),
    ],
)
def test_what_cannot_be_checked_raises(env, options, message):
    with pytest.raises(MarlkitError, match=message):
        check_env(env, **options)


def test_a_batched_environment_that_never_ends_is_stopped():
    endless = marlkit.PettingZooFace(type("Endless", (Counter,), {"limit": -1}), "Counter")
    with pytest.raises(marlkit.MarlkitError, match="passed 10,000 steps"):
        marlkit.evaluate(marlkit.NetworkPolicy(Counter.spec), endless, 1)
