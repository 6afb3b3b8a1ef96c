"""Users' own scenarios."""

import re

import numpy as np
import pytest

import marlkit
from marlkit.cli.main import main

AMBUSH = '''
# A wall with a gap.
limit = 40
order = "hunt"
terrain = """
............
............
............
............
............
######...###
............
............
............
............
"""
allies = [{ unit = "sniper", count = 2, at = [3.5, 7] }, { unit = "medivac", at = [6, 7] }]
enemies = [{ unit = "zergling", at = [3, 2.5] }]

[units.sniper]
like = "marine"
health = 20
weapon = { damage = 9 }
'''
MARINE = {"unit": "marine", "at": [9, 16]}


def write(folder, data):
    (folder / "ambush.toml").write_bytes(data)
    return f"smac-sim/{folder / 'ambush.toml'}"


def test_a_file_defines_units_and_terrain(tmp_path):
    env = marlkit.make_env(write(tmp_path, AMBUSH.encode()))
    observations, _ = env.reset(seed=0)
    units = env.team.units[0]
    assert units[["max_health", "damage", "range"]].tolist()[1] == (20, 9, 5)
    assert env.metadata["horizon"] == 40
    # The medivac sorts first, and its patients are allies 1 and 2, though there is one enemy.
    assert observations["agent_0"]["action_mask"].tolist() == [0, 1, 0, 1, 1, 1, 0, 1, 1]
    assert env.state()[2:4] == pytest.approx([(6 - 6) / 8, (7 - 5) / 6])
    east = 0
    while len(env.agents) == 3:
        env.step(dict.fromkeys(env.agents, 1))
        east = max(east, units["x"][-1])
    assert east > 6
    assert env.agents


@pytest.mark.parametrize(
    "data",
    [
        AMBUSH.encode("utf-8-sig"),
        AMBUSH.replace("\n", "\r\n").encode(),
        AMBUSH.replace("\n.", "\n  .").encode(),
    ],
    ids=["byte order mark", "Windows line ends", "indented drawing"],
)
def test_a_file_as_people_save_it(tmp_path, data):
    envs = [marlkit.make_env(write(tmp_path, each)) for each in (AMBUSH.encode(), data)]
    for env in envs:
        env.reset(seed=0)
    assert envs[0].snapshot().tobytes() == envs[1].snapshot().tobytes()
    np.testing.assert_array_equal(envs[0].team.terrain.open, envs[1].team.terrain.open)


def test_the_command_line_takes_a_file(tmp_path, capsys):
    name, out = write(tmp_path, AMBUSH.encode()), str(tmp_path / "run")
    assert main(["train", "mappo", name, "--steps", "200", "--out", out]) == 0
    assert main(["certify", out, "--sigma", "0.05", "--samples", "100", "--votes", "11"]) == 0
    assert "win rate" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"limit": 0}, "`limit`: Expected `int` >= 1"),
        ({"limt": 5}, "unknown field `limt`"),
        ({"allies": []}, "`allies`: Expected `array` of length >= 1"),
        ({"allies": [MARINE | {"unit": "marin"}]}, "`allies[0].unit`: Unknown unit 'marin'. Did"),
        (
            {"allies": [MARINE, {"unit": "marine"}]},
            "`allies[1]`: Object missing required field `at`",
        ),
        ({"allies": [MARINE | {"count": 10**9}]}, "`allies[0].count`: Expected `int` <= 128"),
        ({"allies": [MARINE | {"count": 100}] * 2}, "`allies`: A side has at most 128"),
        ({"allies": [MARINE | {"at": [9, float("nan")]}]}, "`allies[0].at[1]`"),
        ({"enemies": [MARINE | {"at": [9, 2]}]}, "`enemies[0].at`: The unit cannot stand"),
        ({"enemies": [MARINE | {"at": [60, 16]}]}, "`enemies[0].at`: The unit cannot stand"),
        ({"enemies": [MARINE | {"unit": "medivac"}]}, "`enemies`: A side with only healers"),
        (
            {"enemies": [MARINE | {"unit": "colossus", "count": 128}]},
            "`enemies[0].at`: There is no room",
        ),
        ({"goal": [16, 30]}, "`goal`: There is no ground"),
        ({"order": "guard", "goal": [16, 16]}, "`goal`: Only"),
        ({"order": "charge"}, "`order`: Unknown order 'charge'. The choices are"),
        ({"enemy_types": ["zealot"]}, "`enemy_types`: It must list"),
        ({"terrain": "lain"}, "`terrain`: Unknown terrain 'lain'. Did you mean 'lane'?"),
        ({"terrain": "........\n" * 7 + "....\n"}, "`terrain`: Row 8 is not as long"),
        ({"terrain": "....x...\n" * 8}, "`terrain`: Row 1 has 'x'"),
        ({"terrain": ("." * 65 + "\n") * 8}, "`terrain`: Each side must be 8 to 64"),
        ({"terrain": "\n"}, "`terrain`: Each side must be"),
        ({"terrain": "########\n" * 8}, "`allies[0].at`: The unit cannot stand"),
        ({"units": {"marine": {"helth": 3}}}, "`units.marine`: Object contains unknown field"),
        ({"units": {"marine": {"weapon": {"range": -1}}}}, "`units.marine.weapon.range`"),
        ({"units": {"marine": {"weapon": {"bonus": 1}}}}, "`units.marine.weapon`: `bonus` needs"),
        ({"units": {"ghost": {"like": "marin"}}}, "`units.ghost.like`: Unknown unit 'marin'"),
        (
            {"units": {"ghost": {"health": 1}}},
            "`units.ghost`: Object missing required field `radius`",
        ),
    ],
)
def test_a_faulty_field_is_named(fields, message):
    with pytest.raises(marlkit.MarlkitError, match=re.escape(message)):
        marlkit.make_env("smac-sim/3m", scenario=fields)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"limit = = 3", "line 1"),
        (AMBUSH.encode("utf-16"), "UTF-8"),
        (b"#" * (2 << 20), "larger than 1 MiB"),
        (b"", "missing required field `allies`"),
    ],
    ids=["syntax", "UTF-16", "huge", "empty"],
)
def test_a_faulty_file_is_named(tmp_path, data, message):
    with pytest.raises(marlkit.MarlkitError, match=f"ambush.toml: .*{message}"):
        marlkit.make_env(write(tmp_path, data))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("smac-sim/3n", {}, "Did you mean 'smac-sim/3m'"),
        ("smac-sim/absent.toml", {}, "No such file"),
        ("smac-sim/3m", {"ilegal": "stop"}, "Did you mean 'illegal'"),
        ("smac-sim/3m", {"scenario": 3}, "scenario=3 is not valid"),
    ],
)
def test_a_faulty_name_or_option_is_named(name, options, message):
    with pytest.raises(marlkit.MarlkitError, match=message):
        marlkit.make_env(name, **options)
