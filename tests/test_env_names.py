"""Names that carry options, and what a name from a file may do."""

import json
import sys

import numpy as np
import pytest

import marlkit
from marlkit import MarlkitError
from marlkit.cli.main import main
from marlkit.envs.name_options import check_stored_name, split_name, with_typed_options
from marlkit.envs.names import label_of
from marlkit_wrappers.grid.switch import Switch


def test_options_in_a_name_reach_the_constructor_and_keywords_win():
    name = "Switch2-v0( step_cost=-1,max_steps=7 )"
    assert marlkit.make_env(name).metadata["horizon"] == 7
    env = marlkit.make_env(name, max_steps=9, render_mode="rgb_array")
    assert env.metadata["horizon"] == 9
    assert label_of(env).name == "Switch2-v0(max_steps=9, step_cost=-1)"
    assert label_of(env).suggested == label_of(marlkit.make_env("Switch2-v0")).suggested


@pytest.mark.parametrize("value", [object(), np.zeros(2), float("nan"), "x" * 5000])
def test_an_option_that_no_name_can_hold_leaves_the_environment_unnamed(tmp_path, value):
    file = tmp_path / "copy (2)" / "mine.py"
    file.parent.mkdir()
    file.write_text("import marlkit\ndef make(x):\n    return marlkit.make_env('Switch2-v0')\n")
    assert label_of(marlkit.make_env(f"{file}:make", x=value)).name is None
    name = f"{file}:make(x=['a.py:b(', {{1: None}}])"
    assert label_of(marlkit.make_env(name)).name == name
    with pytest.raises(MarlkitError, match="missing a required argument: 'x'"):
        marlkit.make_env(f"{file}:make")


@pytest.mark.parametrize(
    "brackets",
    [
        "(3)",
        "(a=1",
        "(a=1)(b=2)",
        "(a=1, a=2)",
        "(a=easy)",
        "(a=print(1))",
        "(**{'a': 1})",
        "(a={[]: 1})",
        "(a=" + "[" * 1000 + "]" * 1000 + ")",
        "(a=" + "-" * 4000 + "1)",
        "(a='" + "x" * 5000 + "')",
    ],
    ids=lambda brackets: brackets[:12],
)
def test_only_literal_keywords_are_read(brackets):
    with pytest.raises(MarlkitError, match=r"Cannot read the options|at most 4096"):
        marlkit.make_env(f"Switch2-v0{brackets}")


def test_typed_options_are_literals_or_else_text():
    typed = ["a=false", "b=1e-3", "c=ram", "d=[1, 2]", "e='7'", "f=x=y", "g=None"]
    values = {"a": False, "b": 0.001, "c": "ram", "d": [1, 2], "e": "7", "f": "x=y", "g": None}
    assert split_name(with_typed_options("X(a=1, z=2)", typed)) == ("X", values | {"z": 2})
    for setting, message in (("a", "key=value"), ("max-steps=3", "cannot hold")):
        with pytest.raises(MarlkitError, match=message):
            with_typed_options("X", [setting])


def test_a_file_may_name_a_plugins_environment_with_plain_options():
    name = "smac-sim/3m(illegal='stop', sizes=[1, 2.5], table={'a': None})"
    assert check_stored_name(name, "run.json") == name
    for name, danger in [
        ("mine.py:make", "imports code"),
        ("gymnasium/mine:Game-v0(a=1)", "imports code"),
        ("X(path='../secret')", "could name a file"),
        ("X(table={'a': ['mine:make']})", "could name a file"),
        ("X(path=b'file')", "could name a file"),
    ]:
        with pytest.raises(MarlkitError, match=f"run.json names .*{danger}.*, say so"):
            check_stored_name(name, "run.json", "say so")


def test_a_run_remembers_the_options_from_its_command_line(tmp_path, capsys):
    def result(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    run, options = str(tmp_path / "run"), ["--env-option", "max_steps=3", "--env-option=clock=true"]
    result("train", "mappo", *options, "Switch2-v0", "--steps", "9", "--out", run)
    again = result("evaluate", run)
    assert (again["env"], again["mean_length"]) == ("Switch2-v0(clock=True, max_steps=3)", 3)
    assert result("evaluate", run, "--env-option", "max_steps=4")["mean_length"] == 4


def test_a_built_in_game_is_built_once_and_the_callers_own_is_left_alone(monkeypatch):
    face, built, build = marlkit.make_env("Switch2-v0"), [], Switch.__init__
    monkeypatch.setattr(Switch, "__init__", lambda s, **k: built.append(s) or build(s, **k))
    with marlkit.open_env("Switch2-v0") as (team, _):
        assert built == [team]
    for env in (face, lambda: face):
        with marlkit.open_env(env) as (team, _):
            assert team is not face.team


def test_grid_worlds_suggest_options_by_game_and_team_in_every_version():
    def is_shared(algorithm, env):
        return marlkit.train(algorithm, f"{env}(max_steps=2)", steps=1).config.shared

    assert not any(is_shared(*each) for each in [("vdn", "Switch4-v1"), ("qmix", "Checkers-v2")])
    assert all(is_shared(*each) for each in [("vdn", "Switch2-v1"), ("qmix", "Switch4-v1")])


def test_pettingzoo_without_registry_gets_upgrade_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo.env_registry", None)
    with pytest.raises(marlkit.MarlkitError, match="--upgrade pettingzoo"):
        marlkit.make_env("pettingzoo/mpe/simple_spread-v4")
