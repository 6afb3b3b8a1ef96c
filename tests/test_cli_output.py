"""Commands keep each other's results, and print no control characters."""

import json
import shlex
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from marlkit import MarlkitError
from marlkit.cli import listing
from marlkit.cli.main import main
from marlkit.cli.shared import Output
from marlkit.core.output_directories import create_unique_directory
from marlkit.core.terminal import escape_control_characters
from marlkit.reports import robustness
from stored_results import store

TARGET = "network.py:score Switch2-v0(max_steps=2)"
CERTIFY = f"certify {TARGET} --samples 99 --votes 3"
ATTACK = f"attack {TARGET} --radius 0.1 --episodes 1 --iterations 1"
EXPECTED_RETURN = "--expected-return --episodes 5 --budgets 0.1 --attack-episodes 1"
ESCAPE = "\x1b]0;title\x07\x9b"


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch, capsys):
    """Runs a command, and returns its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    Path("network.py").write_text(
        "score = lambda features: features[..., [0, 1, 0, 1, 1]]\n"
        "detached = lambda features: score(features).detach()\n"
    )
    return lambda command: (main(shlex.split(command)), *capsys.readouterr())


def read_files(directory):
    return {file.name: file.read_bytes() for file in Path(directory).glob("[!.]*.*")}


@given(st.text())
def test_escaped_text_has_no_control_character_and_keeps_printable_text(text):
    escaped = escape_control_characters(text)
    assert not any(ord(each) < 32 or 127 <= ord(each) < 160 for each in escaped)
    assert escaped == text or not text.isprintable()


def test_names_are_escaped_in_results_errors_and_progress(run):
    store(f"runs/run{ESCAPE}", algorithm=f"two\nlines{ESCAPE}", env=f"env{ESCAPE}")
    (store(f"runs/corrupt{ESCAPE}") / "run.json").write_text("{")
    for command in (f"report runs --episodes 0 --out 'out{ESCAPE}'", f"evaluate 'file{ESCAPE}'"):
        _, stdout, stderr = run(command)
        assert r"\x1b]0;title\x07\x9b" in stdout + stderr
        assert all(line.isprintable() for line in (stdout + stderr).split("\n"))


def test_warnings_are_escaped(run, monkeypatch):
    def format_warning(arguments):
        return Output({"text": warnings.formatwarning(ESCAPE, UserWarning, "file", 1)}, "")

    monkeypatch.setattr(listing, "run", format_warning)
    assert r"\x1b]0;title" in json.loads(run("list --json")[1])["text"]


def test_concurrent_callers_get_different_directories():
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: create_unique_directory(Path("runs"), "x"), range(40)))
    assert paths == set(Path("runs").iterdir())
    assert len(paths) == 40


@pytest.mark.parametrize("flags", ["", "--out shared --overwrite"])
def test_overlapping_command_gets_another_directory_or_is_rejected(run, monkeypatch, flags):
    save, results = robustness.Findings.save, []

    def overlap_and_save(*arguments):
        monkeypatch.setattr(robustness.Findings, "save", save)
        results.append(run(f"{CERTIFY} --sigma 0.2 {flags}"))
        save(*arguments)

    monkeypatch.setattr(robustness.Findings, "save", overlap_and_save)
    monkeypatch.setattr(robustness, "plot_radii", lambda *_: None)
    assert run(f"{CERTIFY} --sigma 0.1 {flags}")[0] == 0
    ((status, _, stderr),) = results
    files = Path().rglob("certificates.json")
    sigmas = sorted(json.loads(file.read_text())["certificates"][0]["sigma"] for file in files)
    assert (status, sigmas) == ((2, [0.1]) if flags else (0, [0.1, 0.2]))
    assert ("Another command is writing" in stderr) == bool(flags)


def test_failed_attack_keeps_the_certificate_and_the_previous_results(run):
    failing = f"certify {TARGET.replace('score', 'detached')} {EXPECTED_RETURN} --out out"
    status, _, stderr = run(failing)
    assert (status, "--attack-episodes 0" in stderr, "results are in out." in stderr) == (2, 1, 1)
    previous = read_files("out")
    assert len(json.loads(previous["certificates.json"])["certificates"]) == 1
    assert "incomplete" in run(f"{failing} --overwrite")[2]
    assert read_files("out") == previous
    assert read_files("out/incomplete").keys() == {"certificates.json", "returns.png"}
    assert run(f"{CERTIFY} --out out --overwrite")[0] == 0
    assert read_files("out").keys() == {"certificates.json", "radii.png"}


def test_failure_to_draw_leaves_no_plot_of_the_previous_numbers(run, monkeypatch):
    Path("out").mkdir()
    Path("out/returns.png").write_text("previous")

    def fail(*_):
        raise MarlkitError("The disk is full.")

    monkeypatch.setattr(robustness, "plot_returns", fail)
    assert run(f"{ATTACK} --out out --overwrite")[0] == 2
    assert read_files("out").keys() == {"attacks.json"}


@pytest.mark.parametrize(
    "command", [CERTIFY, ATTACK, "sweep --algorithms vdn --envs Switch2-v0 --out out --dry-run"]
)
def test_sigma_is_never_read_as_one_value_for_each_feature(run, monkeypatch, command):
    for vector in ("[0.1,0.2]", "[0.1, 0.2]", "'(0.1, 0.2)'", "0.1,.1", "0.1 0 5", "agent_0=0.1"):
        status, _, stderr = run(f"{command} --sigma {vector}")
        assert (status, "σ for each feature or agent is not supported" in stderr) == (2, True)
    monkeypatch.setattr(robustness.Findings, "save", lambda *_: None)
    assert "Each is a separate run with that σ on every" in run(f"{command} --sigma 0.1,0.2")[1]
