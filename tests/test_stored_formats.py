"""Files that release 0.5.0 wrote open, resume and appear in reports.

Never regenerate `tests/stored/v1`: a change that breaks a test here needs a migration.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import marlkit
from helpers import same_weights

STORED = Path(__file__).parent / "stored/v1"
ENV = marlkit.Copies("Switch2-v0(max_steps=10)", copies=4)
OFFLINE_OPTIONS = {"updates": 120, "batch_steps": 40, "width": 8}
SWEEP_OPTIONS = {"episodes": 2, "width": 8, "out": "sweep", "workers": 1}
ONLINE_GRID = {
    "sigmas": [0.1],
    "certify": {"samples": 100, "votes": 11},
    "steps": 80,
    "round_steps": 40,
}


@pytest.fixture(autouse=True)
def _work_in_copy(tmp_path, monkeypatch):
    """The copy has new paths and new modification times, as after `cp -r`."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1", copy_function=shutil.copyfile))


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_metrics(directory):
    return list(map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines()))


def read_report_rows(directory, table):
    report = marlkit.report(directory, out="report", episodes=0)
    with Path(f"report/report-{table}.csv").open(encoding="utf-8-sig", newline="") as file:
        return report, list(csv.DictReader(file))


@pytest.mark.parametrize("name", ["trained", "pretrained", "finetuned", "hardened"])
def test_run_policy_loads_and_evaluates(name):
    policy = marlkit.load_policy(f"runs/{name}")
    assert policy.origin.env == ENV.env
    assert marlkit.evaluate(policy, ENV, episodes=2).mean_return == pytest.approx(-2)


def test_resume_of_finished_run_returns_stored_policy():
    expected = marlkit.load_policy(STORED / "runs/trained")
    assert same_weights(marlkit.rerun("runs/trained", resume=True), expected)
    start = marlkit.load_policy("runs/pretrained")
    resumed = marlkit.rerun("runs/finetuned", policy=start, resume=True)
    assert same_weights(resumed, marlkit.load_policy(STORED / "runs/finetuned"))


def test_rerun_repeats_stored_settings():
    marlkit.rerun("runs/trained", out="repeated")
    stored, repeated = read_json("runs/trained/run.json"), read_json("repeated/run.json")
    assert stored["options"].items() <= repeated["options"].items()
    assert repeated["curve"][-1]["steps"] == 200


@pytest.mark.parametrize(("name", "total_steps"), [("on_policy", 200), ("replay", 400)])
def test_online_checkpoint_resumes(name, total_steps):
    directory = Path("checkpoints", name)
    stored_rows, reported_steps = read_metrics(directory), []
    marlkit.rerun(
        directory, resume=True, callback=lambda metrics, _: reported_steps.append(metrics["steps"])
    )
    # The last stored row is that of the interrupted iteration, which is repeated.
    assert reported_steps == list(range(stored_rows[-1]["steps"], total_steps + 1, 40))
    assert read_metrics(directory)[: len(stored_rows) - 1] == stored_rows[:-1]
    assert len(read_json(directory / "run.json")["curve"]) == total_steps // 40
    assert not (directory / "checkpoint").exists()


def test_offline_checkpoint_resumes_to_weights_of_uninterrupted_run():
    data, reported_updates = marlkit.load_dataset("runs/data"), []
    resumed = marlkit.pretrain(
        "bc",
        data,
        out="checkpoints/offline",
        resume=True,
        callback=lambda metrics, _: reported_updates.append(metrics["updates"]),
        **OFFLINE_OPTIONS,
    )
    assert reported_updates[0] > 1
    expected = marlkit.load_policy("offline_uninterrupted.safetensors")
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["poor", "medium", "good"])
def test_tier_dataset_and_policy_load(name):
    expected = read_json("tiers/tiers.json")["tiers"][name]
    data = marlkit.load_dataset(f"tiers/{name}")
    assert (len(data), data.mean_return) == (2, pytest.approx(expected["mean_return"]))
    assert marlkit.load_policy(f"tiers/{name}").task == data.spec


def test_report_lists_finished_and_interrupted_runs():
    report, rows = read_report_rows(["runs", "checkpoints", "tiers", "sweep"], "runs")
    assert report.runs == len(rows) == 11
    assert not [problem for problem in report.problems if "Left out" in problem]


def test_report_lists_certificates_and_attacks():
    _, rows = read_report_rows("runs/trained", "findings")
    values = {}
    for row in rows:
        values.setdefault(row["measure"], []).append(float(row["value"]))
    assert values == {
        "Smoothed return": pytest.approx([-2]),
        "Certified radius, ideal policy": [0],
        "Certified radius, deployed vote": [0],
        "Paper's radius": [0],
        "Certified return, ideal policy": pytest.approx([-2] * 2),
        "Certified return, deployed vote": pytest.approx([-2] * 2),
        "Certified mean return": pytest.approx([-2] * 2),
        "Return under PGD": pytest.approx([-2] * 6),
    }


def test_sweep_skips_finished_jobs_and_runs_added_seed():
    stored_files = {file: file.read_bytes() for file in Path("sweep").rglob("*") if file.is_file()}
    online = marlkit.sweep("mappo", ENV, seeds=[0, 1, 2], **ONLINE_GRID, **SWEEP_OPTIONS)
    assert (len(online.rows), online.failures) == (6, {})
    offline = marlkit.sweep(
        "bc", data=["runs/data"], seeds=[0], updates=4, batch_steps=40, **SWEEP_OPTIONS
    )
    assert [row.result["mean_return"] for row in offline.rows] == pytest.approx([-2])
    assert all(file.read_bytes() == content for file, content in stored_files.items())
