"""The simulator as an environment: SMAC's arrays, rewards and endings, seeds and snapshots."""

import json
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo.test import parallel_api_test, parallel_seed_test, state_test
from pettingzoo.utils import parallel_to_aec

import marlkit
from marlkit_wrappers.smac_sim.plugin import NAMES
from marlkit_wrappers.smac_sim.scenario import built_in
from skirmish import ATTACK, STOP, Skirmish, play_at_random


def arranged(name, cases):
    """The frame of a map's units on open ground, as the cases place them."""
    team = marlkit.make_env(name, scenario={"terrain": "field"}).team
    team.reset(np.arange(len(cases["units"])))
    snapshots = team.snapshot(np.arange(len(cases["units"])))
    units, kinds = snapshots["units"], list(team.scenario.kinds)
    units[:, team.spec.size :] = np.sort(units[0, team.spec.size :], order="rank")
    assert [kinds[kind] for kind in units["kind"][0]] == cases["kinds"].tolist()
    for index, field in enumerate(("x", "y", "health", "shield", "cooldown", "energy")):
        units[field] = cases["units"][..., index]
    units["last_action"][:, : team.spec.size] = cases["last_actions"]
    return team.restore(snapshots)


@pytest.mark.parametrize("name", NAMES)
def test_arrays_equal_smacs_own(name, smac_data):
    prefix = name.removeprefix("smac-sim/") + "."
    with np.load(smac_data / "layout_cases.npz") as file:
        cases = {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}
    frame = arranged(name, cases)
    np.testing.assert_array_equal(frame.features, cases["obs"])
    np.testing.assert_array_equal(frame.states, cases["state"])
    # The dead, who have only SMAC's no-op, are absent.
    np.testing.assert_array_equal(frame.masks[..., 1:], cases["avail"][..., 1:])
    np.testing.assert_array_equal(~frame.masks.any(-1), cases["avail"][..., 0])


def test_the_maps_are_smacs(smac_data):
    maps = json.loads((smac_data / "maps.json").read_text())["maps"]
    assert sorted(NAMES) == sorted(f"smac-sim/{name}" for name in maps)
    for name, facts in maps.items():
        team = marlkit.make_env(f"smac-sim/{name}").team
        sizes = team.spec.horizon, team.spec.features, team.spec.actions, team.spec.state_size
        assert sizes == tuple(
            facts[k] for k in ("episode_limit", "obs_size", "n_actions", "state_size")
        )
        assert 20 / team.layout["reward_scale"] == pytest.approx(facts["max_reward"])


def test_an_observation_and_a_state_by_hand():
    fight = Skirmish([("stalker", 10, 16), ("zealot", 10, 20)], [("dummy zealot", 13, 12)])
    fight.allies["shield"][:, 0], fight.enemies["health"] = 20, 25
    fight.allies["hurt_at"] = 0
    fight.play(STOP, STOP)
    # The type bits are of "dummy zealot", "stalker" and "zealot".
    moves, own = [1, 1, 1, 1], [1, 0.25, 0, 1, 0]
    enemy = [1, 5 / 9, 3 / 9, -4 / 9, 0.25, 1, 1, 0, 0]
    ally = [1, 4 / 9, 0, 4 / 9, 1, 1, 0, 0, 1]
    np.testing.assert_allclose(fight.frame.features[0, 0], moves + enemy + ally + own, rtol=1e-6)
    state = [
        *(1, 0, -6 / 28, 0, 0.25, 0, 1, 0),
        *(1, 0, -6 / 28, 4 / 28, 1, 0, 0, 1),
        *(0.25, -3 / 28, -4 / 28, 1, 1, 0, 0),
        *(0, 1, 0, 0, 0, 0, 0) * 2,
    ]
    np.testing.assert_allclose(fight.frame.states[0], state, rtol=1e-6)
    assert fight.frame.masks[0, :, ATTACK].tolist() == [True, False]


def test_3m_starts_as_the_real_game_does():
    team = marlkit.make_env("smac-sim/3m").team
    team.reset(np.arange(4000))
    places = np.stack([team.units["x"], team.units["y"]], -1)
    np.testing.assert_allclose(places[0, :3], [[9, 15.312], [9, 16], [9.688, 16]], atol=0.002)
    names = {(22.86, 16.0): "C", (22.86, 15.31): "S", (23.55, 16.0): "E"}
    orders = Counter("".join(names[tuple(at)] for at in copy[3:].round(2)) for copy in places)
    assert orders.keys() == {"CSE", "CES", "SEC", "ESC"}
    assert all(900 < count < 1100 for count in orders.values())


def test_a_win_earns_twenty_and_says_so():
    env = marlkit.make_env(
        "smac-sim/3m", scenario={"enemies": [{"unit": "marine", "at": [13, 16]}]}
    )
    env.reset(seed=0)
    total = 0
    while env.agents:
        _, rewards, terminations, truncations, infos = env.step(dict.fromkeys(env.agents, ATTACK))
        assert len(set(rewards.values())) == 1
        total += rewards["agent_0"]
    assert total == pytest.approx(20)
    assert all(terminations.values())
    assert not any(truncations.values())
    said = {key: infos["agent_0"][key] for key in ("battle_won", "dead_allies", "dead_enemies")}
    assert said == {"battle_won": True, "dead_allies": 0, "dead_enemies": 1}


def test_a_dead_agent_leaves_with_smacs_no_op():
    env = marlkit.make_env("smac-sim/3m")
    env.reset(seed=0)
    while len(env.agents) == 3:
        observations, _, terminations, _, infos = env.step(dict.fromkeys(env.agents, STOP))
    (dead,) = (agent for agent, ended in terminations.items() if ended)
    assert observations[dead]["action_mask"].tolist() == [1] + [0] * 8
    assert not observations[dead]["observation"].any()
    assert (infos[dead]["dead_allies"], infos[dead]["battle_won"]) == (1, False)
    env.step(dict.fromkeys(env.agents, STOP))
    assert env.state()[21:].reshape(3, 9)[env.possible_agents.index(dead), 0] == 1


@pytest.mark.parametrize(
    ("allies", "enemies", "action", "won"),
    [
        ([("marine", 16, 16)], [("dummy marine", 16, 12), ("medivac", 28, 28)], ATTACK, True),
        ([("baneling", 16, 16)], [("dummy marine", 16, 15)], ATTACK, False),
        ([("baneling", 16, 16), ("medivac", 4, 4)], [("dummy marine", 16, 15)], ATTACK, False),
    ],
    ids=["only a medivac is left", "mutual destruction", "only our medivac is left"],
)
def test_endings(allies, enemies, action, won):
    fight = Skirmish(allies, enemies, limit=1)
    fight.enemies["health"][:, 0] = 1
    (reward,) = fight.play(action, *[STOP] * (len(allies) - 1))
    frame = fight.frame
    assert (frame.terminated.item(), frame.truncated.item(), frame.won.item()) == (True, False, won)
    assert reward == pytest.approx((1 + 10 + 200 * won) * fight.team.layout["reward_scale"])


def test_a_time_out_is_a_truncation_and_no_win():
    fight = Skirmish([("marine", 4, 4)], [("marine", 28, 28)], limit=3)
    fight.play(STOP, steps=2)
    assert not fight.frame.truncated.item()
    fight.play(STOP)
    frame = fight.frame
    assert (frame.terminated.item(), frame.truncated.item(), frame.won.item()) == (False, True, 0)
    assert frame.masks.any()


@pytest.mark.parametrize("action", [0, ATTACK])
def test_an_illegal_action_is_refused_and_changes_nothing_unless_forgiven(action):
    strict, forgiving = (marlkit.make_env("smac-sim/3m", illegal=i) for i in ("refuse", "stop"))
    strict.reset(seed=0), forgiving.reset(seed=0)
    actions = {"agent_0": 4, "agent_1": action, "agent_2": 2}
    with pytest.raises(marlkit.MarlkitError, match=f"'agent_1' chose action {action}, which its"):
        strict.step(actions)
    strict.step(actions | {"agent_1": STOP})
    forgiving.step(actions)
    assert strict.snapshot().tobytes() == forgiving.snapshot().tobytes()


@pytest.mark.parametrize(
    ("actions", "copies"),
    [
        ([[1, 1]], [0]),
        ([[1, 1, 1]], [2]),
        ([[1, 1, 99]], [0]),
        ([[1, -5, 1]], [0]),
        ([[1] * 3] * 2, [1, 1]),
    ],
)
def test_the_kernel_is_never_given_a_bad_index(actions, copies):
    team = marlkit.make_env("smac-sim/3m").team
    team.reset(np.arange(2))
    with pytest.raises(marlkit.MarlkitError):
        team.step(np.array(actions), np.array(copies))


@pytest.mark.parametrize("name", ["3m", "MMM", "2c_vs_64zg"])
def test_pettingzoo_accepts_it(name):
    def make():
        return marlkit.make_env(f"smac-sim/{name}", illegal="stop")

    parallel_api_test(marlkit.make_env(f"smac-sim/{name}"), num_cycles=200)
    parallel_seed_test(make)
    state_test(parallel_to_aec(make()), make(), num_cycles=3)


@pytest.mark.parametrize("name", ["2s3z", "MMM2", "bane_vs_bane", "2m_vs_1z"])
def test_a_copy_depends_on_its_seed_alone_and_a_snapshot_replays(name):
    batch, single = (marlkit.make_env(f"smac-sim/{name}").team for _ in range(2))

    def focus_fire(team, frame, steps):
        for _ in range(steps):
            scores = np.zeros(frame.masks.shape) + np.arange(frame.masks.shape[-1])
            scores[..., 5] = 0
            actions = marlkit.greedy_actions(scores, frame.masks)
            frame = team.step(actions, np.arange(len(actions)))
        return frame

    frame = focus_fire(batch, batch.reset(np.arange(7, 12)), 10)
    focus_fire(single, single.reset(np.array([9])), 10)
    saved = batch.snapshot(np.array([2]))
    assert saved.tobytes() == single.snapshot(np.array([0])).tobytes()
    later = focus_fire(batch, frame, 8)
    replayed = focus_fire(single, single.restore(saved), 8)
    for field, array in vars(replayed).items():
        np.testing.assert_array_equal(array[0], getattr(later, field)[2])
    assert len({units.tobytes() for units in batch.units}) == 5


def test_a_snapshot_of_another_map_is_refused():
    envs = [marlkit.make_env(f"smac-sim/{name}") for name in ("3m", "3s_vs_3z", "8m")]
    for env in envs:
        env.reset(seed=0)
    for other in envs[1:]:
        with pytest.raises(marlkit.MarlkitError, match="another environment"):
            other.restore(envs[0].snapshot())


def test_the_kernel_is_cached_and_threads_change_nothing():
    script = """
import marlkit, numpy, zlib
from marlkit_wrappers.smac_sim import kernel
team = marlkit.make_env("smac-sim/2s3z").team
team.reset(numpy.arange(256))
for _ in range(20):
    team.step(numpy.ones((256, 5), int), numpy.arange(256))
print(zlib.crc32(team.units.tobytes()), len(kernel.run.stats.cache_misses))
"""
    marlkit.make_env("smac-sim/3m").reset(seed=0)
    one, three = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"NUMBA_NUM_THREADS": threads}
        ).split()
        for threads in "13"
    )
    assert one == three
    assert one[1] == b"0"


def test_threads_leave_torch_alone_and_survive_a_fork():
    script = """
import marlkit, multiprocessing, numpy, torch
def play():
    marlkit.make_env("smac-sim/8m").team.reset(numpy.arange(256))
torch.set_num_threads(1)
play()
child = multiprocessing.get_context("fork").Process(target=play)
child.start(), child.join()
print(torch.get_num_threads(), child.exitcode)
"""
    variables = os.environ | {"NUMBA_NUM_THREADS": "2"}
    said = subprocess.check_output([sys.executable, "-c", script], env=variables, timeout=300)
    assert said.split() == [b"1", b"0"]


def check_random_play(env, seeds, steps):
    team = env.team
    for copies, frame in play_at_random(team, seeds, steps):
        units = team.units[copies]
        assert abs(frame.features).max() <= 1
        assert np.isfinite(frame.states).all()
        assert (frame.rewards >= 0).all()
        assert ((units["health"][:, : team.spec.size] > 0) == frame.masks.any(-1)).all()
        for field in ("health", "shield", "energy"):
            assert ((units[field] >= 0) & (units[field] <= units[f"max_{field}"])).all()
        assert team.terrain.open[
            units["moves"], units["y"].astype(int), units["x"].astype(int)
        ].all()
    return frame


@pytest.mark.parametrize("name", NAMES)
def test_random_play_keeps_the_rules_and_ends(name):
    frame = check_random_play(marlkit.make_env(name), range(4), steps=401)
    assert (frame.terminated | frame.truncated).all()


armies = st.lists(
    st.fixed_dictionaries(
        {
            "unit": st.sampled_from([*built_in("units"), "odd"]),
            "count": st.integers(1, 6),
            "at": st.tuples(*[st.floats(2, 17.99)] * 2),
        }
    ),
    min_size=1,
    max_size=3,
)
odd_units = st.fixed_dictionaries(
    {
        "like": st.sampled_from(["marine", "zealot", "colossus", "baneling", "stalker"]),
        "radius": st.floats(0.125, 2),
        "speed": st.floats(0, 12),
        "moves": st.sampled_from(["walking", "striding", "flying"]),
        "weapon": st.fixed_dictionaries({"period": st.floats(0.125, 3), "hits": st.integers(1, 4)}),
    }
)


@given(armies, armies, odd_units, st.sampled_from(["attack-move", "hunt"]), st.integers(0, 2**32))
def test_random_scenarios_keep_the_rules(allies, enemies, odd, order, seed):
    cells = np.random.default_rng(seed).choice(list(".#^"), (20, 20), p=[0.86, 0.1, 0.04])
    for group in allies + enemies:
        cells[19 - int(group["at"][1]), int(group["at"][0])] = "."
    fields = {
        "allies": [*allies, allies[0] | {"unit": "marine"}],
        "enemies": [*enemies, enemies[0] | {"unit": "zergling"}],
        "units": {"odd": odd},
        "order": order,
        "terrain": "\n".join(map("".join, cells)),
    }
    try:
        env = marlkit.make_env("smac-sim/3m", scenario=fields)
    except marlkit.MarlkitError as error:
        refusal = str(error)
    else:
        check_random_play(env, [seed, 1], steps=40)
        return
    assert "no room" in refusal


def test_rendering_shows_the_battle():
    env = marlkit.make_env("smac-sim/MMM", render_mode="rgb_array")
    env.reset(seed=0)

    def middle(colour):
        return np.argwhere((env.render() == colour).all(-1)).mean(0) / 20

    blue, red = (0x1F, 0x77, 0xB4), (0xD6, 0x27, 0x28)
    assert (env.render().shape, env.render().dtype) == ((640, 640, 3), np.uint8)
    np.testing.assert_allclose([middle(blue), middle(red)], [[16, 9], [16, 23]], atol=1)
    for _ in range(3):
        env.step(dict.fromkeys(env.agents, 2))
    assert middle(blue)[0] < 14
    assert middle(red)[1] < 21
