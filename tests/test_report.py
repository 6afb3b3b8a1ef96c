"""Reports: their statistics, their reading of folders, their exports, and the page itself."""

import io
import json
import math
import os
import shutil
from base64 import b64decode
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import marlkit
from marlkit import MarlkitError, SmoothedPolicy
from marlkit.cli.main import main
from marlkit.core.files import write_json
from marlkit.data.dataset import DataSource
from marlkit.reports import robustness
from marlkit.reports.comparison import compare, over_tasks
from marlkit.reports.folders import read_folders
from marlkit.reports.groups import labelled_groups
from marlkit.reports.measuring import Plan
from marlkit.reports.replay import record_stills
from marlkit.reports.statistics import Curve, band, estimate
from stored_results import exported, store, store_certificate, words_of

ENV = "Switch2-v0(max_steps=6)"
HOSTILE = '=<img src=x onerror="document.title=1">$x_{1$,&amp;'
CHROMIUM_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def greedy(*rates):
    return [
        {"steps": 100 * n, "greedy_return": 10 * rate, "greedy_win_rate": rate}
        for n, rate in enumerate(rates)
    ]


def groups_in(folder):
    groups = labelled_groups(read_folders([Path(folder)]).runs)
    return {label: [run.settings.seed for run in runs] for label, runs in groups.items()}


def test_the_interquartile_mean_leaves_out_the_outer_quarters():
    assert estimate([-1000, 0, 1, 2, 3, 10, 11, 5000]).value == 4
    assert estimate([1, 2, 9]).value == 4
    assert estimate([7]).interval is None
    # Of the 27 resamples of three seeds, the least and the greatest each have more than 2.5%.
    assert estimate([1, 2, 9]).interval == (1, 9)


def test_the_interval_has_the_width_that_theory_gives():
    # For normal scores, the interquartile mean's variance is 1.195 σ²/n.
    scores = np.random.default_rng(0).normal(size=400)
    low, high = estimate(scores).interval
    assert high - low == pytest.approx(2 * 1.96 * math.sqrt(1.195 / 400), rel=0.12)


def test_each_task_is_resampled_on_its_own():
    assert estimate([0, 0, 0, 0], [1, 1, 1, 1]).interval == (0.5, 0.5)
    assert estimate([0, 0, 0, 0, 1, 1, 1, 1]).interval == (0, 1)
    assert estimate([0, 1], [1]).interval is None


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=200), min_size=2, max_size=4))
def test_a_band_stays_within_its_curves(values):
    found = band([Curve(np.arange(len(each), dtype=float), np.array(each)) for each in values])
    if found is not None:
        least, most = min(map(min, values)) - 1e-6, max(map(max, values)) + 1e-6
        assert found.x[-1] <= min(map(len, values)) - 1
        assert least <= found.interval.min() <= found.interval.max() <= most


def test_a_band_lines_curves_up_by_their_steps():
    fine, coarse = np.array([0.0, 5, 10, 20]), np.array([0.0, 10])
    found = band([Curve(fine, 2 * fine), Curve(coarse, 4 * coarse)])
    assert found.x.tolist() == [0, 5, 10]
    assert found.middle.tolist() == [0, 15, 30]
    assert found.interval.tolist() == [[0, 10, 20], [0, 20, 40]]


def test_runs_that_never_reach_a_win_rate_count_as_the_slowest():
    for seed, rates in enumerate([(0, 0.6, 0.8, 1), (0, 0.2, 0.2, 0.6), (0, 0, 0.4, 0.1)]):
        # Lucky exploring rounds must not count.
        rows = [*greedy(*rates), {"steps": 1, "mean_return": 99, "win_rate": 1}]
        store(f"runs/{seed}", seed, rows=rows)
    report = marlkit.report("runs", episodes=0)
    (row,) = report.groups
    found = [(row[f"steps_to_{rate}"], row[f"reached_{rate}"]) for rate in range(20, 101, 20)]
    assert found == [(100, 3), (200, 3), (300, 2), (None, 1), (None, 1)]
    assert row["steps_measured_on"] == "greedy"
    assert "too few 1 of 3" in words_of(report)
    assert "while exploring" not in words_of(report)
    lucky = {(r["play"], r["metric"]) for r in exported(report, "curves") if r["value"] == "99.0"}
    assert lucky == {("exploring", "return")}


def test_labels_name_what_tells_groups_apart():
    for seed in (0, 1):
        for lr in (0.1, 0.01):
            store(f"runs/{lr}-{seed}", seed, options={"lr": lr, "width": 8})
        store(f"runs/vdn-{seed}", seed, algorithm="vdn", options={"device": f"cuda:{seed}"})
        for teacher in ("x", "y"):
            store(f"runs/{teacher}/seed-{seed}/hard", seed, job="harden")
        for tier in ("good", "poor"):
            own = {"algorithm": "madt", "learned_from": f"{tier}{seed}"}
            data = (DataSource(f"/data/{tier}/seed-{seed}/dataset"),)
            start = store(f"runs/pre-{tier}{seed}", seed, job="pretrain", data=data, **own)
            policy = str(start.absolute() / "policy.safetensors")
            store(f"runs/fine-{tier}{seed}", seed, job="finetune", policy=policy, **own)
    labels = [
        *("hardened (x)", "hardened (y)", "qmix (lr=0.01)", "qmix (lr=0.1)", "vdn"),
        *("madt fine-tuned (start.data=good)", "madt fine-tuned (start.data=poor)"),
        *("madt pre-trained (data=good)", "madt pre-trained (data=poor)"),
    ]
    assert groups_in("runs") == {label: [0, 1] for label in labels}


def test_a_repeated_seed_or_an_unknown_source_is_not_taken_for_another_seed():
    for name, seed in (("old-0", 0), ("old-1", 1), ("new-0", 0), ("new-1", 1), ("copy", 1)):
        store(f"twice/{name}", seed)
    expected = {"qmix (copy)": [1], "qmix (new-*)": [0, 1], "qmix (old-*)": [0, 1]}
    assert groups_in("twice") == expected
    for seed, data in enumerate(("good", "poor")):
        store(f"unsaved/{data}", seed, job="pretrain", data=(None,), learned_from=data)
    assert list(groups_in("unsaved").values()) == [[0], [1]]


def test_old_unfinished_and_damaged_folders_leave_the_rest_whole():
    store("runs/done", 0, 5.0, greedy(0, 0.4))
    going = store("runs/going", 1, 99.0, greedy(1, 1, 1))
    (going / "run.json").unlink()
    with (going / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 300, "gree')
    old = store("runs/old", 0, None, [{"updates": 1, "loss": 2.0}], algorithm="bc")
    for name in ("settings.json", "metrics.jsonl"):
        (old / name).unlink()
    (store("runs/broken") / "run.json").write_text("{")
    Path("runs/loop").symlink_to(".")
    report = marlkit.report(["runs", "runs/done"], episodes=0)
    found = {row["group"]: (row["return_iqm"], row["steps_to_40"]) for row in report.groups}
    assert found == {"qmix": (5, 100), "bc pre-trained": (None, None)}
    assert report.runs == 3
    assert [r["run"] for r in exported(report, "curves")].count("going") == 6
    (problem,) = report.problems
    assert "broken" in problem
    for text in ("1 unfinished", "is damaged", "With one seed there is no interval"):
        assert text in words_of(report)


def test_what_an_overwritten_run_left_is_not_credited_to_the_new_one():
    for name in ("kept", "overwritten"):
        directory = store(f"runs/{name}", algorithm=name)
        store_certificate(directory, directory)
    store(directory, seed=1, score=None, algorithm=name)
    report = marlkit.report("runs", episodes=0)
    assert [row["return_iqm"] for row in report.groups] == [1, None]
    assert [(r["run"], r["folder"], r["measure"]) for r in exported(report, "findings")] == [
        ("kept", ".", "Certified mean return"),
        ("", "overwritten", "Certified mean return"),
        ("", "overwritten", "Greedy return"),
    ]
    assert "credited to no run: 2. No finished run in this report has" in report.summary()


def test_a_run_of_several_tasks_has_its_own_curve_in_each():
    rows = [{"steps": 10, "mean_return": 2, "mean_return/0": 1, "mean_return/1": 3}]
    store("runs/both", rows=rows, env=["a", "b"])
    curves = exported(marlkit.report("runs", episodes=0), "curves")
    assert [(row["task"], row["value"]) for row in curves] == [("a", "1.0"), ("b", "3.0")]


def test_scores_are_normalised_on_each_task_before_they_are_pooled():
    for seed in (0, 1):
        for env, scores in {"a": (0, 5, 10), "b": (-300, -250, -100)}.items():
            for name, score in zip(("bc", "vdn", "qmix"), scores, strict=True):
                store(f"runs/{env}/{name}{seed}", seed, score, env=env, algorithm=name)
    tasks = compare(read_folders([Path("runs")]), Plan(0, 0, {}, 0), lambda *_: None)
    (overall,) = over_tasks(tasks)
    found = {label: each.value for label, each in overall.returns.items()}
    assert found == {"bc": 0, "vdn": 0.375, "qmix": 1}
    assert overall.returns["vdn"].interval == (0.375, 0.375)


def test_every_environment_for_marl_eval_is_one_array():
    for seed in (0, 1):
        for env in ("smac-sim/3m", "smac-sim/8m"):
            for n, rates in enumerate([(0, 1), (0, 0.2, 0.4)]):
                own = {"env": env, "options": {"lr": n, "net": n}, "win_rate": 0.5}
                store(f"runs/{env}/{n}-{seed}", seed, 7.0, greedy(*rates), **own)
    store("runs/lone", env="smac-sim/3m", algorithm="bc", job="pretrain")
    report = marlkit.report("runs", episodes=0)
    data = json.loads(Path("runs/report/report-marl-eval.json").read_text())
    assert list(data) == ["smac-sim", "smac-sim (no curves)"]
    assert list(data["smac-sim"]) == ["3m", "8m"]
    for algorithms in data["smac-sim"].values():
        assert list(algorithms) == ["qmix (lr=0; net=0)", "qmix (lr=1; net=1)"]
        for runs, halfway in zip(algorithms.values(), (0.5, 0.1), strict=True):
            assert list(runs) == ["run_1", "run_2"]
            run = runs["run_2"]
            assert list(run) == [*(f"step_{n}" for n in range(1, 22)), "absolute_metrics"]
            step = {"step_count": 50, "return": [10 * halfway], "win_rate": [halfway]}
            assert run["step_11"] == step
            assert run["absolute_metrics"] == {"return": [6, 8], "win_rate": [0.5]}
    assert "not StarCraft II's" in report.summary()
    assert words_of(report).count("These results are the simulator") == 3
    assert {row["simulator"] for row in exported(report, "summary")} == {"True"}


def test_students_are_grouped_by_how_their_teachers_were_trained():
    for number, (seed, algorithm) in enumerate([(0, "vdn"), (0, "qmix"), (1, "qmix"), (1, "vdn")]):
        teacher = store(f"teachers/{number}", seed, algorithm=algorithm).absolute()
        source = {"policy": str(teacher / "policy.safetensors"), "learned_from": str(number)}
        store(f"runs/{number}", seed, job="harden", **source)
    labels = ["hardened (teacher.algorithm=qmix)", "hardened (teacher.algorithm=vdn)"]
    assert groups_in("runs") == {label: [0, 1] for label in labels}


def test_findings_are_shown_under_the_environment_that_they_are_about(trained):
    second = "Switch2-v0(clock=False, max_steps=6)"
    run = store("runs/both", env=["a", second])
    trained("vdn").save(run / "policy.safetensors")
    (run / "evaluation.json").unlink()
    findings = robustness.attack_each([trained("vdn")], ENV, ["random"], [{"radius": 0.1}])
    findings.save(run / "second", marlkit.Copies("Switch2-v0(max_steps=6,clock=False)"))
    findings.save(run / "other", "smac-sim/8m")
    write_json(run / "older/attacks.json", "attacks", findings.to_dict())
    report = marlkit.report("runs", episodes=0)
    assert {
        row["folder"]: (row["task"], row["run"], row["simulator"])
        for row in exported(report, "findings")
    } == {
        "older": ("a", "both", "False"),
        "second": (second, "both", "False"),
        "both/other": ("smac-sim/8m", "", "True"),
    }
    assert "both/other in smac-sim/8m" in words_of(report)
    assert "Simulator smac-sim/8m:" in words_of(report)


def test_a_stored_name_runs_no_code_unless_the_user_gives_it(trained):
    code = f"open('ran', 'w').close()\nimport marlkit\nmake = lambda: marlkit.make_env({ENV!r})"
    Path("mine.py").write_text(code)
    store("runs/logged", 0, None, greedy(0, 0.3), env="mine.py:make")
    trained("vdn").save("runs/logged/policy.safetensors")
    report = marlkit.report("runs")
    assert not Path("ran").exists()
    assert "a name that imports code" in words_of(report)
    assert (report.groups[0]["return_iqm"], report.groups[0]["random_return"]) == (3, None)

    report = marlkit.report("runs", env="mine.py:make")
    assert report.groups[0]["return_iqm"] == marlkit.evaluate(trained("vdn"), ENV).mean_return
    assert "There is no replay. The environment gives no picture" in words_of(report)


def test_runs_in_a_factorys_environment_are_matched_to_it():
    def make():
        env = marlkit.make_env(ENV, render_mode="rgb_array")
        del env._marlkit_label
        return env

    marlkit.train("mappo", make, steps=12, round_steps=12, out="runs/own")
    assert "No name rebuilds it" in marlkit.report("runs").problems[0]
    report = marlkit.report("runs", env=make)
    assert not report.problems
    assert "Replay" in words_of(report)


def test_only_a_report_is_replaced():
    store("runs/a", rows=greedy(0, 1))
    Path("index.html").write_text("mine")
    with pytest.raises(MarlkitError, match="already exists"):
        marlkit.report("runs", "index.html")
    assert Path("index.html").read_text() == "mine"
    marlkit.report("runs", "index.html", episodes=0, overwrite=True)
    assert Path("index-curves.csv").exists()
    store("runs/a")
    marlkit.report("runs", "index.html", episodes=0)
    assert not Path("index-curves.csv").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("missing", "no folder at missing"),
        ("empty", "no runs"),
        ("runs --episodes -1", "episodes"),
        ("runs --out runs/a/run.json", "not a writable folder"),
        ("runs --env Switch4-v0", "None of the runs"),
    ],
)
def test_a_mistake_is_one_line(command, cause, capsys):
    store("runs/a")
    Path("empty").mkdir()
    assert main(["report", *command.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_bounds_are_rounded_down_and_never_averaged():
    for seed, bounds in enumerate([(1.99999, "-Infinity"), (5.0, -1.00001), (0.5, -1.00001)]):
        folder = store(f"runs/{seed}", seed)
        for horizon in (10, 20):
            store_certificate(
                folder / f"h{horizon}",
                folder,
                horizon=horizon,
                bounds=dict(zip(("0.1", "0.2"), bounds, strict=True)),
                finished={"0.1": True, "0.2": False},
            )
    words = words_of(marlkit.report("runs", episodes=0))
    assert "qmix horizon=10 3 0.1 0.1 1.999 0.5 to 5 within 10 steps" in words
    assert "horizon=20 3 0.1 0.2 −1.001 none to −1.001 within 20 steps search cut short" in words


def test_a_long_replay_is_thinned_and_keeps_its_ends(trained):
    policy, env = trained("vdn"), "Switch2-v0(max_steps=37)"
    stills = record_stills(policy, env, 0, most=8)
    assert [still.step for still in stills] == [0, 8, 16, 24, 32, 37]
    assert stills[-1].earned == pytest.approx(marlkit.evaluate(policy, env, 1).mean_return)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A report of real runs, with every kind of certificate, and what those gave."""
    runs = tmp_path_factory.mktemp("real") / HOSTILE
    small = {"steps": 36, "round_steps": 12, "evaluations": 2, "evaluation_episodes": 2}
    for seed in (0, 1):
        policy = marlkit.train("vdn", ENV, net="mlp", seed=seed, out=runs / f"vdn{seed}", **small)
    store(runs / HOSTILE, 0, -3.0, greedy(0, 1), ENV, HOSTILE, options={HOSTILE: HOSTILE})
    store(runs / os.fsdecode(b"not-utf-8-\xff"), env=HOSTILE)
    smoothed = [SmoothedPolicy(policy, 0.01, samples=100, votes=11, seed=0)]
    certify = partial(robustness.certify_each, smoothed, ENV, attack_episodes=0)
    found = {
        "steps": robustness.certify_steps(smoothed, ENV),
        "paper": robustness.certify_steps(smoothed, ENV, method="paper"),
        "search": certify("return", radii=[0.001, 0.002], seconds=5),
        "paper-search": certify("return", method="paper", seconds=5),
        "mean": certify("expected-return", budgets=[0.01], episodes=20),
        "attack": robustness.attack_each([policy], ENV, ["random"], [{"radius": 0.1}], episodes=1),
    }
    for name, findings in found.items():
        kind = "certificates" if findings.certificates else "attacks"
        write_json(runs / "vdn1" / name / f"{kind}.json", kind, findings.to_dict())
    uncredited = {"attacks": [found["attack"].attacks[0].to_dict() | {"policy_checksum": None}]}
    write_json(runs / f"loose{HOSTILE}/attack/attacks.json", "attacks", uncredited)
    return marlkit.report(runs, runs.parent, episodes=200), policy, found


def test_missing_evaluations_and_random_play_are_played(real):
    report, policy, _ = real
    (run,) = (row for row in exported(report, "runs") if row["run"] == "vdn1")
    assert float(run["greedy_return"]) == marlkit.evaluate(policy, ENV, 200).mean_return
    # In six steps, random play all but never gets home, and each agent loses 0.1 a step.
    (row,) = (row for row in report.groups if row["group"] == "vdn")
    assert row["random_return"] == pytest.approx(-1.2, abs=0.05)
    assert json.loads(report.to_json())["runs"] == 4


def test_random_play_is_not_a_fixed_action():
    store("runs/a", env="gymnasium/CartPole-v1")
    # Its known mean is 22. Always pushing one way lasts 9 steps.
    assert marlkit.report("runs", episodes=200).groups[0]["random_return"] == pytest.approx(
        22, 0.15
    )


def test_every_kind_of_certificate_is_read(real):
    report, _, found = real
    steps, paper, search, claimed, mean = (
        each.certificates[0] for each in list(found.values())[:5]
    )
    rows = [row for row in exported(report, "findings") if row["run"] == "vdn1"]
    numbers = {
        (row["measure"], row["radius"] or row["budget"]): (float(row["value"]), row["guarantee"])
        for row in rows
    }
    expected = {
        ("Certified radius, ideal policy", ""): (steps.radius, "True"),
        ("Certified radius, deployed vote", ""): (steps.deployed_radius, "True"),
        ("Paper's radius", ""): (paper.radius, "False"),
        ("Paper's search: least return", ""): (claimed.least_return, "False"),
        ("Certified return, ideal policy", "0.002"): (search.bounds[0.002], "True"),
        ("Certified return, deployed vote", "0.001"): (search.deployed_bounds[0.001], "True"),
        ("Certified mean return", "0.01"): (mean.bounds[0.01], "True"),
        ("Return under random noise", "0.1"): (found["attack"].attacks[0].mean_return, "False"),
    }
    assert {key: numbers[key] for key in expected} == expected
    assert "Paper&#39;s radius no guarantee" in words_of(report)


def test_a_spreadsheet_finds_no_formula(real):
    rows = exported(real[0], "runs")
    (row,) = (row for row in rows if row["greedy_return"] == "-3.0")
    assert row["run"] == row["algorithm"] == f"'{HOSTILE}"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_browser(real, tmp_path):
    # Alone in its folder, as when it is sent to someone.
    file = Path(shutil.copy(real[0].page, tmp_path))
    requests, errors = [], []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(file.as_uri())

        assert page.title() == f"{HOSTILE} · marlkit report"
        assert page.locator("img[src=x]").count() == 0
        expect(page.get_by_role("heading", name=HOSTILE, exact=True)).to_have_count(2)
        expect(page.locator("#loose tbody th").first).to_have_text(f"loose{HOSTILE}/attack")
        expect(page.locator(".problem").first).to_contain_text("could not be played")

        task = page.locator("section", has=page.get_by_role("heading", name=ENV))
        chart = task.get_by_role("img", name="Return, greedy evaluations")
        assert chart.bounding_box()["height"] > 150
        assert chart.locator(".band").count() == 1
        task.get_by_role("button", name="vdn").click()
        page.mouse.move(0, 0)
        expect(chart.locator(".line.lit")).to_have_css("opacity", "1")
        expect(chart.locator(".line:not(.lit)")).to_have_css("opacity", "0.15")

        screen = task.locator(".screen img:visible")
        picture = b64decode(screen.get_attribute("src").partition(",")[2])
        assert len(Image.open(io.BytesIO(picture)).getcolors()) > 3
        task.get_by_role("button", name="Play").click()
        expect(task.locator("output")).to_have_text("Step 6, return −1.20")
        task.get_by_role("slider").fill("2")
        expect(screen).to_have_attribute("alt", "Step 2, return −0.40")

        with page.expect_download() as download:
            page.get_by_role("link", name="report-summary.csv").click()
        assert download.value.path().read_bytes() == Path(real[0].exports[0]).read_bytes()

        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        browser.close()
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
    assert not errors
