"""The adapter for real StarCraft II, over a stand-in that replays recordings."""

import importlib
import json
import sys
from contextlib import closing

import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

import marlkit
import smac_stand_in
from helpers import indifferent
from marlkit import Copies, MarlkitError, make_env
from marlkit.cli.main import main
from marlkit.envs.parallel import WorkerCopies
from marlkit.learning.seeds import SeedRange
from processes import games_run
from recordings import battles, whole, write

PACKAGE = {
    "smac/__init__.py": "",
    "smac/env/__init__.py": "from smac_stand_in import StarCraft2Env",
    "smac/env/starcraft2/maps/smac_maps.py": "get_smac_map_registry = lambda: {'3m': {}}",
}
WIN, LOSS, TIME_OUT, BREAKDOWN = 0, 1, 5, 7
"""Seeds at which the stand-in starts with such a battle."""

pytestmark = pytest.mark.filterwarnings("ignore:StarCraft II broke down")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    yield write_files
    for name in [name for name in sys.modules if name.partition(".")[0] == "smac"]:
        del sys.modules[name]


@pytest.fixture
def lock(install, tmp_path, monkeypatch):
    """Installs the stand-in, and checks at the end that no game is left running."""
    install(PACKAGE | {"lock": ""})
    monkeypatch.setenv("RECORDING", str(write(tmp_path / "battles.h5", battles())))
    monkeypatch.setattr(smac_stand_in, "faults", [])
    yield tmp_path / "lock"
    assert not games_run(tmp_path / "lock")


@pytest.fixture
def env(lock):
    with closing(make_env("smac/3m")) as made:
        yield made


@pytest.fixture(params=["made up", "real"])
def recording(request, lock, monkeypatch):
    """The file that the stand-in replays, and a run of episodes that ends with a breakdown."""
    if request.param == "made up":
        return lock.with_name("battles.h5"), range(BREAKDOWN + 1)
    link = lock.with_name("real.h5")
    link.symlink_to(request.getfixturevalue("smac_data") / "recordings/3m_medium.h5")
    monkeypatch.setenv("RECORDING", str(link))
    return link, range(1500, 1886)


def finish(env):
    """Stop until the episode ends. Gives the return, and what the last step returned."""
    total = 0
    while env.agents:
        last = env.step(dict.fromkeys(env.agents, 1))
        total += max(last[1].values())
    return total, last


def test_recorded_battles_come_through_pettingzoos_interface_unchanged(recording):
    file, episodes = recording
    fields = smac_stand_in.read(str(file))
    with closing(make_env("smac/3m")) as env:
        for episode in episodes[:-1]:
            one = {name: array[episode] for name, array in fields.items()}
            env.reset(seed=episode)
            for row in range(1, one["filled"].sum()):
                slots = {agent: int(agent[-1]) for agent in env.agents}
                actions = one["actions"][row - 1, :, 0]
                seen, rewards, ended, cut, infos = env.step(
                    {a: actions[s] for a, s in slots.items()}
                )
                assert env.game.actions == actions.tolist()
                assert rewards == dict.fromkeys(slots, one["reward"][row - 1, 0])
                assert np.array_equal(env.state(), one["state"][row])
                assert env.agents == [a for a in slots if not (ended[a] or cut[a])]
                for agent, slot in slots.items():
                    mask = seen[agent]["action_mask"]
                    assert np.array_equal(seen[agent]["observation"], one["obs"][row, slot])
                    assert np.array_equal(mask, one["avail_actions"][row, slot])
                    assert (mask.dtype, infos[agent].pop("action_mask") is mask) == (np.int8, True)
                    assert infos[agent].keys() == {"battle_won", "dead_allies", "dead_enemies"}
                    assert ended[agent] or not mask[0]
            assert not env.agents


def test_what_is_collected_equals_the_imported_recording(recording, monkeypatch):
    file, episodes = recording
    # The stand-in starts from the episode whose index is the seed.
    monkeypatch.setattr(SeedRange, "derive_seeds", lambda _, seed, count: np.full(count, seed))
    stored, game = marlkit.load_dataset(file), Copies("smac/3m", copies=1, workers=0)
    player = indifferent(stored.spec.actions)
    data = marlkit.collect(player, game, len(episodes), seed=episodes.start)
    assert data.spec.without_blocks() == stored.spec
    for ours, theirs in zip(data, map(stored.__getitem__, episodes), strict=True):
        known = len(theirs.rewards) + (theirs.ending == marlkit.Ending.TRUNCATED)
        for name in ("features", "masks", "states"):
            assert np.array_equal(getattr(ours, name)[:known], getattr(theirs, name)[:known])
        np.testing.assert_allclose(ours.rewards[:-1], theirs.rewards[:-1])
    for name in ("endings", "won"):
        np.testing.assert_array_equal(whole(data, name), whole(stored, name)[episodes])


def test_a_breakdown_is_neither_won_nor_lost(env):
    env.reset(seed=BREAKDOWN)
    with pytest.warns(UserWarning, match="no outcome"):
        _, (_, rewards, ended, cut, infos) = finish(env)
    assert (any(rewards.values()), any(ended.values()), all(cut.values())) == (False, False, True)
    assert infos["agent_0"].keys() == {"aborted", "action_mask"}
    assert marlkit.evaluate(indifferent(8), env, BREAKDOWN + 1).win_rate == 2 / 7
    env.close()
    assert marlkit.evaluate(indifferent(8), env, 1, seed=BREAKDOWN).win_rate is None


@pytest.mark.parametrize(
    "before",
    [lambda env: None, lambda env: env.step(dict.fromkeys(env.agents, 1)), finish],
    ids=["at once", "mid-episode", "after a breakdown"],
)
def test_an_early_reset_neither_shrinks_rewards_nor_leaks_a_game(env, before):
    env.reset(seed=BREAKDOWN)
    before(env)
    env.reset(seed=WIN)
    assert finish(env)[0] == battles()["reward"][WIN, :3].sum() > 0


def test_the_stand_in_does_punish_a_second_reset(lock):
    game = smac_stand_in.StarCraft2Env()
    game.reset()
    first = game.process
    game.reset()
    game.close()
    assert (games_run(lock), game.inflation) == (True, 2)
    first.kill()
    first.wait()


@pytest.mark.parametrize(("reseed", "seeds"), [(False, [5, 5, 5]), (True, [5, 9, 9])])
def test_seeds_go_to_the_constructor(lock, reseed, seeds):
    used = []
    with closing(make_env("smac/3m", reseed=reseed, difficulty="3")) as env:
        for seed in (2**32 + 5, 9, None):
            env.reset(seed=seed)
            used.append(env.game.seed())
            assert env.game.difficulty == "3"
            finish(env)
    assert used == seeds


def test_options_are_converted_to_the_types_that_smac_needs(lock):
    with closing(make_env("smac/3m(difficulty=7)")) as env:
        env.reset(seed=0)
        assert env.game.difficulty == "7"
    for option in ("difficulty=10", "game_version=4.10", "step_mul=0.5"):
        with pytest.raises(MarlkitError, match=option.partition("=")[0]):
            make_env(f"smac/3m({option})")


@pytest.mark.parametrize("played", [False, True])
def test_a_breakdown_inside_a_reset_starts_a_new_game(env, played):
    if played:
        env.reset(seed=LOSS)
        finish(env)
    smac_stand_in.faults += [None, None]
    env.reset(seed=TIME_OUT)
    assert finish(env)[1][3] == {"agent_0": True}
    smac_stand_in.faults += [None] * 3
    with pytest.raises(MarlkitError, match="broke down 3 times"):
        env.reset()


def test_an_illegal_action_is_refused_or_becomes_stop(env):
    for call in (env.state, lambda: env.step({})):
        with pytest.raises(MarlkitError, match=r"call reset\(\)"):
            call()
    env.reset()
    for action in (0, 7, 8, -1, 1.5, None):
        with pytest.raises(MarlkitError, match=f"'agent_1' needs one of .* got {action}"):
            env.step({"agent_0": 2, "agent_1": action})
    with closing(make_env("smac/3m", illegal="stop")) as lenient:
        lenient.reset()
        lenient.step({"agent_0": 2, "agent_1": 7})
        assert lenient.game.actions == [2, 1]
        with pytest.raises(MarlkitError, match="got 8"):
            lenient.step({"agent_0": 8})


def test_pettingzoos_own_checks_pass(env):
    parallel_api_test(env, num_cycles=20)
    parallel_seed_test(lambda: make_env("smac/3m", illegal="stop"))
    assert env.state_space.contains(env.state())


def test_games_start_only_when_played_and_run_in_four_workers(lock):
    with marlkit.open_env("smac/3m") as (team, _):
        assert (type(team), team.max_copies, games_run(lock)) == (WorkerCopies, 4, False)
        team.reset(np.arange(2))
        assert games_run(lock)


def test_the_commands_train_on_it_with_and_without_workers(lock, capsys):
    results = []
    for flags in ("", "--workers 0"):
        out = lock.with_name(f"run{len(results)}")
        assert main(f"train qmix smac/3m --steps 60 --out {out} --json {flags}".split()) == 0
        results.append(json.loads(capsys.readouterr().out) | {"out": None})
    assert results[0] == results[1]
    assert marlkit.load_policy(out).origin.env == "smac/3m"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("smac/3mm", {}, "Did you mean 'smac/3m'"),
        ("smac/3m", {"dificulty": "1"}, "Did you mean 'difficulty'"),
        ("smac/3m", {"illegal": "stp"}, "Did you mean 'stop'"),
        ("smac/3m", {"continuing_episode": False}, "sets continuing_episode itself"),
    ],
)
def test_bad_names_and_options(lock, name, options, message):
    with pytest.raises(MarlkitError, match=message):
        make_env(name, **options)


def test_a_missing_game_gets_the_install_steps(env):
    smac_stand_in.faults.append(ValueError("Map 3m.SC2Map not found."))
    with pytest.raises(MarlkitError, match=r"3m.SC2Map not found\. To install.*SC2PATH.*SMAC_Maps"):
        env.reset()


@pytest.mark.skipif(importlib.util.find_spec("pysc2") is not None, reason="SMAC may be installed")
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "needs the SMAC package: pip install"),
        ({"smac/notes.txt": ""}, "needs the SMAC package: pip install"),
        ({"smac/__init__.py": ""}, "unrelated package .* pip uninstall smac && pip install"),
        ({"smac/__init__.py": "import pyrfr"}, "unrelated package"),
        (PACKAGE | {"smac/env/__init__.py": "import pysc2"}, "No module named 'pysc2'"),
        (PACKAGE | {"smac/env/__init__.py": r"raise TypeError('Old.\nMore')"}, r"SMAC \(Old\)"),
    ],
)
def test_a_missing_or_wrong_package_gets_the_install_command(install, files, message):
    install(files)
    with pytest.raises(MarlkitError, match=f"{message}.*protobuf<3.21.*oxwhirl/smac"):
        make_env("smac/3m")
