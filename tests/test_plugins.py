"""Third parties' packages: the example, really installed, among broken ones."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import marlkit
from marlkit.cli.main import main
from marlkit.core import registry

EXAMPLE = Path(__file__).parent.parent / "examples/plugin"
BROKEN = {
    "missing": ("import no_such_module", "No module named 'no_such_module'"),
    "exits": ("import sys; sys.exit(3)", "SystemExit(3)"),
    "garbled": ("def (:", "SyntaxError"),
    "empty": ("", "has no attribute 'plugin'"),
    "mistyped": ("plugin = 3", "is not a"),
    "nameless": ("import marlkit; plugin = marlkit.EnvPlugin(print, None)", "list of names"),
}


def declare(site, package, envs=(), policies=()):
    """What pip leaves of a package that has these entry points."""
    folder = site / f"{package}-1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    lines = ["[marlkit.envs]", *envs, "[marlkit.policies]", *policies]
    (folder / "entry_points.txt").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", site, EXAMPLE]
    subprocess.run(pip, check=True)
    for name, (source, _) in BROKEN.items():
        (site / f"plugin_{name}.py").write_text(source)
        declare(site, name, *[[f"{name} = plugin_{name}:plugin"]] * 2)
    # It comes before marlkit on the path, and in the alphabet.
    declare(site, "clashing", ["Switch2 = plugin_exits:plugin"], ["vdn = plugin_exits:plugin"])
    declare(site, "zealous", policies=["a2c = plugin_exits:plugin"])
    (site / "facade.py").write_text("from behind_facade import Hidden")
    (site / "behind_facade.py").write_text(
        "from marlkit_policies.vdn import VDN\nclass Hidden(VDN): pass"
    )
    aliases = ["hidden = facade:Hidden", "alias = marlkit_policies.vdn:VDN"]
    declare(site, "aliases", policies=aliases)
    return site


@pytest.fixture
def command(site, tmp_path, monkeypatch, capsys):
    """Runs a command with those packages installed. Gives its result, or its one line of error."""
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    registry._entry_points.cache_clear()

    def run(words, status=0):
        found = main([*words.split(), "--json"])
        out, err = capsys.readouterr()
        assert found == status, out + err
        return err if status else json.loads(out)

    yield run
    registry._entry_points.cache_clear()


def test_the_example_is_listed_checked_trained_and_certified(command, site):
    listed = command("list")
    assert "a2c" in listed["algorithms"]
    assert "Rendezvous-v0" in listed["environments"]
    assert Path(sys.modules["marlkit_example"].__file__).is_relative_to(site)
    assert command("list a2c")["train"]["entropy"]["meaning"] == "Weight of the entropy bonus"
    for subject in ("Rendezvous-v0", "--algorithm a2c", "--algorithm a2c --net transformer"):
        assert {each["status"] for each in command(f"check {subject}")["findings"]} == {"ok"}
    assert command("train a2c Rendezvous-v0 --steps 1 --out untrained")["mean_return"] < 0.5
    assert command("train a2c Rendezvous-v0 --out run")["mean_return"] > 0.8
    assert command("check --policy run")["passed"]
    command("certify run --sigma 0.1 --samples 500")
    smoothed = marlkit.SmoothedPolicy(marlkit.load_policy("run"), 0.1, samples=500, seed=0)
    assert smoothed.certify("Rendezvous-v0").radius > 0
    assert smoothed.certify_return("Rendezvous-v0", [0.01]).bounds[0.01] > 0


def test_the_example_is_short_and_uses_public_names_only():
    sources = {path.name: path.read_text("utf-8") for path in EXAMPLE.glob("marlkit_example/*.py")}
    assert len(sources["a2c.py"].splitlines()) <= 55
    nodes = [node for source in sources.values() for node in ast.walk(ast.parse(source))]
    used = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "marlkit"
    }
    assert {"Algorithm", "EnvPlugin"} <= used <= set(marlkit.__all__)
    assert not any("from marlkit" in text or "import marlkit." in text for text in sources.values())


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plugin_is_reported_when_listed_and_refused_when_used(command, name):
    listed, cause = command("list"), BROKEN[name][1]
    assert name not in listed["algorithms"] + listed["environments"]
    assert [cause in error for error in listed["errors"] if repr(name) in error] == [True, True]
    assert cause in command(f"check {name}-v0", status=2)
    assert len(command(f"train {name} Switch2-v0", status=2).splitlines()) == 1


def test_a_name_stays_with_marlkit_or_else_the_first_package(command):
    assert [error for error in command("list")["errors"] if "ignored" in error] == [
        "The environment 'Switch2' of clashing is ignored: marlkit has that name.",
        "The algorithm 'vdn' of clashing is ignored: marlkit has that name.",
        "The algorithm 'a2c' of zealous is ignored: marlkit-example has that name.",
    ]
    assert marlkit.train("vdn", "Switch2-v0", steps=1).origin.algorithm_name == "vdn"


def test_a_policy_loads_though_its_entry_point_only_re_exports_the_class(command):
    marlkit.train("hidden", "Switch2-v0", steps=1).save("policy")
    assert marlkit.load_policy("policy").origin.algorithm_name == "hidden"
