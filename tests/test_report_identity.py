"""A report credits results by checksum, and never joins results with different settings."""

import os
import re
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import marlkit
from marlkit import MarlkitError
from marlkit.core.files import write_json
from marlkit.core.identity import compute_policy_checksum
from marlkit.core.output_directories import lock_directory
from marlkit.reports import page, plots
from marlkit.reports.comparison import compare, over_tasks
from marlkit.reports.findings_tables import findings_tables
from marlkit.reports.folders import read_folders
from marlkit.reports.measuring import Plan
from marlkit.reports.stored_runs import read_policy_checksum
from marlkit.smoothing.attacks import Attack
from stored_results import exported, identify_policy, store, store_certificate, words_of

STORED = Path(__file__).parent / "stored/v1"
ENV = "Switch2-v0(max_steps=3)"
ATTACK = Attack(
    *(4, 1.0, 3.0, None, (1.0,) * 4),
    **{"method": "pgd", "radius": 0.1, "budget": None, "agents": ("x", "y"), "sigma": 0.1},
    **{"env_seed": 0, "votes": 11, "iterations": 20, "draws": 32, "same_start": False},
)
ATTACK_CHANGES = [
    *({"agents": ("x",)}, {"episodes": 37}, {"votes": 5}, {"iterations": 1}, {"draws": 2}),
    *({"same_start": True}, {"env_seed": 1}),
]


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store_attacks(directory, run_directory, radii, **changes):
    changes |= identify_policy(run_directory)
    attacks = [replace(ATTACK, radius=radius, **changes).to_dict() for radius in radii]
    write_json(Path(directory, "attacks.json"), "attacks", {"attacks": attacks})


def read_contents():
    return read_folders([Path("runs")])


def list_credits():
    findings = read_contents().findings
    return sorted((each.run.name if each.run else "", each.place) for each in findings)


def list_rows():
    (table,) = findings_tables(read_contents().findings, lambda filed: "label")
    return [(row.variant, row.size, row.seeds) for row in table.rows]


def compare_tasks(plan=None):
    return compare(read_contents(), plan or Plan(0, 0, {}, 0), lambda *_: None)


def count_curve_points(report):
    pattern = r'data-series="\d+">\s*<path d="([^"]*)"[^>]*stroke-dasharray'
    paths = re.findall(pattern, Path(report.page).read_text("utf-8"))
    return [len(re.findall("[ML]", path)) for path in paths]


@pytest.mark.parametrize("name", ["madt", "mappo", "qmix", "vdn"])
def test_checksum_of_file_equals_checksum_of_loaded_policy(name):
    file = STORED / f"{name}.safetensors"
    assert read_policy_checksum(file) == compute_policy_checksum(marlkit.load_policy(file))


def test_results_are_credited_wherever_they_lie_and_however_old():
    first, second = store("runs/first", 0), store("runs/second", 1, score=7.0)
    store_certificate(first / "misplaced", second)
    store_certificate("runs/outside", first)
    Path("runs/second/evaluation.json").rename("runs/outside/evaluation.json")
    for file in Path("runs/outside").iterdir():
        os.utime(file, (0, 0))
    assert list_credits() == [("first", "outside"), ("second", "first/misplaced")]
    assert [run.score.mean_return for run in read_contents().runs] == [1, 7]


def test_each_copy_of_a_run_is_credited_once():
    run = store("runs/original")
    store_certificate(run / "certified", run)
    shutil.copytree(run, "runs/copy")
    assert list_credits() == [("copy", "certified"), ("original", "certified")]
    assert [len(group.scores) for group in compare_tasks()[0].groups] == [1, 1]


def test_uncredited_results_state_the_reason():
    run, other = store("runs/a", env_checksum="old"), store("other")
    shutil.copy(other / "policy.safetensors", run / "best.safetensors")
    store_certificate(run / "best", other)
    store_certificate(run / "changed", run, env_checksum="new")
    store_certificate(run / "function", run, policy_checksum=None)
    store_certificate(run / "same", run, env_checksum="old")
    notes = {filed.place: filed.note for filed in read_contents().findings}
    assert notes["same"] == ""
    assert "best.safetensors" in notes["a/best"]
    assert "its definition" in notes["a/changed"]
    assert "function without weights" in notes["a/function"]


def test_results_of_release_0_5_are_shown_uncredited_and_expected_returns_are_marked():
    report = marlkit.report([STORED / "runs/trained", STORED / "sweep"], episodes=0)
    rows = exported(report, "findings")
    assert {(row["run"], "release 0.5.0" in row["note"]) for row in rows} == {("", True)}
    assert [row["measure"] for row in rows].count("Greedy return") == 3
    marked = {(row["measure"], row["guarantee"]) for row in rows if "redo" in row["condition"]}
    assert marked == {("Certified mean return", "False")}
    for text in (words_of(report), report.summary()):
        assert "may have replayed training seeds" in text
        assert "recorded no checksum of the policy" in text


def test_each_definition_of_an_environment_is_a_task():
    store("runs/old", 0, env_checksum="1" * 64)
    store("runs/unknown", 2)
    assert [len(task.group_of) for task in compare_tasks()] == [2]
    run = store("runs/new", 1, env_checksum="2" * 64)
    store_certificate(run, run, env_checksum="2" * 64)
    assert {task.name: (len(task.group_of), len(task.findings)) for task in compare_tasks()} == {
        "a [definition 11111111]": (1, 0),
        "a [definition 22222222]": (1, 1),
        "a [definition unknown]": (1, 0),
    }


def test_run_is_not_scored_in_a_changed_environment():
    run = store("runs/a", score=None, env=ENV, env_checksum="another definition")
    shutil.copy(STORED / "runs/trained/policy.safetensors", run)
    (task,) = compare_tasks(Plan(1, 0, {}, 2))
    assert (task.measured.scores, task.measured.random) == ({}, None)
    assert "definition has changed" in task.measured.problems[0]


@pytest.mark.parametrize("change", ATTACK_CHANGES, ids=str)
def test_attacks_with_different_settings_are_different_series(change):
    run = store("runs/a")
    store_attacks(run / "first", run, [0.1, 0.3])
    store_attacks(run / "second", run, [0.2], **change)
    variants = {size: variant for variant, size, _ in list_rows()}
    assert variants[0.1] == variants[0.3] != variants[0.2]
    attacks = [ATTACK, replace(ATTACK, radius=0.2, **change), replace(ATTACK, radius=0.3)]
    curves = dict(plots._group_attacks(attacks))
    assert [[each.size for each in curve] for curve in curves.values()] == [[0.1, 0.3], [0.2]]


@pytest.mark.parametrize(
    "change",
    [
        {"samples": 9},
        {"votes": 3},
        {"alpha": 0.5},
        {"beta": 0.3},
        {"scope": "step"},
        {"horizon": 9},
    ],
    ids=str,
)
def test_certificates_with_different_settings_are_not_seeds_of_one_row(change):
    settings = {"votes": 11, "alpha": 0.01, "scope": "history", "horizon": 5}
    for seed in range(3):
        run = store(f"runs/{seed}", seed)
        store_certificate(run, run, env_seed=seed, **settings | (change if seed == 2 else {}))
    assert sorted(seeds for *_, seeds in list_rows()) == [1, 2]


def test_repeated_attack_is_not_a_second_seed():
    run = store("runs/a")
    attacks = [replace(ATTACK, mean_return=value, **identify_policy(run)) for value in (1.0, 2.0)]
    write_json(run / "attacks.json", "attacks", {"attacks": [each.to_dict() for each in attacks]})
    assert [seeds for *_, seeds in list_rows()] == [1, 1]


def test_curve_joins_the_same_runs_only_and_states_its_counts():
    store_attacks("runs/first", store("runs/0", 0), [0.1, 0.2, 0.3, 0.4, 0.5])
    store_attacks("runs/second", store("runs/1", 1), [0.1, 0.2])
    report = marlkit.report("runs", episodes=0)
    assert count_curve_points(report) == [2, 3]
    assert "under PGD (dashed): 1 to 2 seeds, 4 episodes" in words_of(report)
    assert "Return under PGD 4 episodes" in words_of(report)


def test_scores_of_different_episode_counts_share_no_interval():
    for seed, episodes in enumerate((32, 32, 2)):
        store(f"runs/{seed}", seed, episodes=episodes)
    found = {group.label: len(group.scores) for group in compare_tasks()[0].groups}
    assert found == {"qmix [episodes=32]": 2, "qmix [episodes=2]": 1}


def test_rejected_hardening_is_not_grouped_with_students():
    for seed, accepted in enumerate((True, False, True)):
        run = store(f"runs/seed-{seed}", seed, job="harden")
        write_json(run / "hardening.json", "hardening", {"accepted": accepted})
    found = {group.label: len(group.runs) for group in compare_tasks()[0].groups}
    assert found == {"hardened": 2, "hardened, teacher returned": 1}


def test_ablation_on_one_task_keeps_its_group_in_the_comparison_across_tasks():
    for env in "ab":
        store(f"runs/{env}/vdn", score=0.0, env=env, algorithm="vdn")
        store(f"runs/{env}/qmix", score=2.0, env=env, options={"lr": 0.1})
    store("runs/a/ablation", score=4.0, options={"lr": 0.5})
    (overall,) = over_tasks(compare_tasks())
    found = {label: each.value for label, each in overall.returns.items()}
    assert found == {"qmix (lr=0.1)": 0.75, "vdn": 0}
    assert overall.omitted_labels == ["qmix (lr=0.5)"]


def test_non_latin_agent_names_are_identifiable_and_raise_no_warning():
    smoothed = marlkit.SmoothedPolicy(torch.nn.Linear(2, 5), 0.1, samples=20, votes=3, seed=0)
    certificate = smoothed.certify(ENV)
    radii = {"日本語": 0.1, "Ωж$_\x1b": 0.2, "अ" * 500: 0.3}
    steps = tuple(replace(step, radii=radii) for step in certificate.steps)
    with warnings.catch_warnings(action="error"):
        plots.plot_radii([replace(certificate, steps=steps)], Path("radii.png"))
    assert plots._format_label("Ωж 日") == r"Ωж \u65e5"


def test_failed_or_concurrent_report_leaves_the_previous_one_whole(monkeypatch):
    store("runs/a")
    marlkit.report("runs", "out", episodes=0)
    expected = {file: file.read_bytes() for file in Path("out").iterdir()}
    store("runs/b", seed=1)
    with (
        lock_directory(Path("out/.report.html.staging"), "report"),
        pytest.raises(MarlkitError, match="Another report"),
    ):
        marlkit.report("runs", "out", episodes=0)

    def fail_on_json(path, content):
        if path.suffix == ".json":
            raise MarlkitError("The disk is full.")
        path.write_bytes(content)

    monkeypatch.setattr(page, "write_atomically", fail_on_json)
    with pytest.raises(MarlkitError, match="disk is full"):
        marlkit.report("runs", "out", episodes=0)
    assert {file: file.read_bytes() for file in Path("out").iterdir()} == expected
