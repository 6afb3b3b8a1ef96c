"""An environment's checksum depends on its definition, and on nothing else."""

import importlib
import os
import runpy
import sys
from itertools import count

import gymnasium
import numpy as np
import pytest
from pettingzoo.utils import BaseParallelWrapper

import marlkit
from helpers import Scripted
from marlkit.envs.source_checksums import hash_module
from marlkit.testing import MaskProbe

SOURCE = '''
"""A game."""
import marlkit
from helpers import Scripted

REWARDS = {"a": 1.0}
REWARDS["b"] = 2.0
UNUSED = 3


def get_reward(agent, step, action):
    policy = REWARDS[agent]
    return policy


class Base(Scripted):
    def __init__(self, bonus=0, render_mode=None):
        """Two agents."""
        super().__init__(reward=get_reward, limit=4, library=marlkit.__name__)


class Game(Base):
    def close(self):
        self.closed = 1


def make(**options):
    return Game(**options)


if __name__ == "__main__":
    policy = marlkit.train("mappo", Game)
'''
RULE_EDITS = [
    ("1.0", "1.5"),
    ("2.0", "0.0"),
    ("return policy", "return -policy"),
    ("= 1\n", "= 2\n"),
]
VERSIONED_SYNTAX = "from math import pi\nclass A:\n    def f(self, x=0): return f'{x!r} {pi:.1f}'"
SCENARIO = """allies = [{ unit = "marine", count = 2, at = [14, 16] }]
enemies = [{ unit = "marine", count = 2, at = [18, 16] }]
"""


def get_checksum(env):
    with marlkit.open_env(env) as (_, label):
        return label.checksum


@pytest.fixture
def write_file(tmp_path):
    indices = count()

    def write(text, suffix=".py"):
        path = tmp_path / f"file_{next(indices)}{suffix}"
        path.write_bytes(text.encode())
        return path

    return write


def resave(text):
    return "\ufeff# A comment.\r\n" + text.replace("\n", "\r\n")


def test_plugin_checksum_is_stable_and_depends_only_on_name_and_options():
    name = "Switch2-v0(max_steps=9, clock=True)"
    expected = "2c562529cea9baf10e3eea2389b95a052fa76f42827d01923db330862b29dc21"
    instance = marlkit.make_env("Switch2-v0", clock=True, max_steps=9, render_mode="rgb_array")
    for env in (name, instance, lambda: instance, marlkit.Copies(name, copies=2)):
        assert get_checksum(env) == expected
    others = ["Switch2-v0", "Switch2-v0(max_steps=9)", "Switch4-v0", BaseParallelWrapper(instance)]
    assert len({expected, None, *map(get_checksum, others)}) == 6


def test_named_file_is_identified_by_its_code(write_file):
    path = write_file(SOURCE)
    expected = get_checksum(f"{path}:make")
    # The same in every Python version, although their syntax trees differ.
    assert hash_module(str(write_file(VERSIONED_SYNTAX))).startswith("87dbd0adc4838131")
    copy = write_file(resave(SOURCE.replace("Two agents", "2 agents").replace("mappo", "vdn")))
    assert get_checksum(f"{copy}:make(render_mode='human')") == expected
    assert get_checksum(marlkit.make_env(f"{copy}:make")) == expected
    checksums = {
        None,
        expected,
        get_checksum(f"{path}:Base"),
        get_checksum(f"{path}:make(bonus=1)"),
    }
    status = path.stat()
    for edit in RULE_EDITS:
        path.write_text(SOURCE.replace(*edit))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        checksums.add(get_checksum(f"{path}:make"))
    assert len(checksums) == 4 + len(RULE_EDITS)


def test_array_options_are_hashed_and_opaque_options_give_no_checksum(write_file):
    name = f"{write_file(SOURCE)}:make"
    first, same, other, opaque = (
        get_checksum(marlkit.make_env(name, bonus=bonus))
        for bonus in (np.ones(2), np.ones(2), np.zeros(2), object())
    )
    assert (first == same != other, opaque) == (True, None)


@pytest.mark.parametrize(
    "name", ["game_package.entry:make", "gymnasium/game_package.entry:ChecksumPole-v0"]
)
def test_modules_that_the_environment_imports_count(tmp_path, monkeypatch, name):
    package = tmp_path / "game_package"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "entry.py").write_text(
        "import gymnasium\nfrom gymnasium.envs.classic_control import CartPoleEnv\n"
        "from . import rules\n"
        "class Pole(CartPoleEnv):\n    penalty = rules.PENALTY\n"
        "make = Pole\ngymnasium.register('ChecksumPole-v0', Pole)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    checksums = []
    for rules in ("PENALTY = 1", "PENALTY = 1  # A comment.", "PENALTY = 2"):
        (package / "rules.py").write_text(rules)
        importlib.invalidate_caches()
        checksums.append(get_checksum(name))
        del gymnasium.registry["ChecksumPole-v0"]
        for module in ("game_package", "game_package.entry", "game_package.rules"):
            del sys.modules[module]
    assert checksums[0] == checksums[1] != checksums[2]


def test_scenario_file_is_identified_by_its_fields(write_file):
    texts = SCENARIO, resave(SCENARIO), SCENARIO.replace("18", "19")
    names = [f"smac-sim/{write_file(text, '.toml')}" for text in texts]
    for build in (str, lambda name: BaseParallelWrapper(marlkit.make_env(name))):
        first, same, other = (get_checksum(build(name)) for name in names)
        assert first == same != other


def test_class_is_identified_by_the_definitions_that_it_uses(write_file):
    def load_class(source):
        return runpy.run_path(str(write_file(source)))["Game"]

    game = load_class(SOURCE)
    expected, used = get_checksum(game), game()
    used.reset()
    unrelated = SOURCE.replace("Game)", "Game, resume=True)").replace("= 3", "= 4")
    for env in (used, lambda: game(), load_class(resave(unrelated))):
        assert get_checksum(env) == expected
    edited = [get_checksum(load_class(SOURCE.replace(*edit))) for edit in RULE_EDITS]
    assert len({None, expected, *edited}) == 2 + len(RULE_EDITS)


def test_unnamed_environments_differ_by_spec_wrapper_and_installed_class():
    envs = [
        Scripted(),
        Scripted(horizon=2),
        BaseParallelWrapper(Scripted()),
        gymnasium.make("CartPole-v1"),
        MaskProbe,
    ]
    assert len({None, *map(get_checksum, envs)}) == len(envs) + 1


def test_class_without_source_has_no_checksum():
    assert get_checksum(type("Generated", (Scripted,), {})) is None
