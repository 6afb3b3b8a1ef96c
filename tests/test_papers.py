"""The scripts that reproduce the two papers."""

import json
import math
import sys
from argparse import Namespace
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from marlkit.experiments.job import with_needs
from scripts import run_script
from test_examples import ROOT

sys.path.append(str(ROOT / "examples"))

import madt_paper
import smoothing_paper
from papers import madt_tables, smoothing_tables
from papers.claims import claim
from papers.study import Study


def quick(paper, folder):
    script = ROOT / "examples" / f"{paper}_paper.py"
    run_script(script, "quick", "--workers", "1", "--out", "out", directory=folder)
    assert "<html" in (folder / "out/report.html").read_text(encoding="utf-8")
    return (folder / "out/results.md").read_text(encoding="utf-8")


def rows(text, title):
    section = text.split(f"# {title}\n")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def stored(folder, pattern):
    (file,) = folder.glob(f"out/runs/*/{pattern}")
    return json.loads(file.read_bytes())


def study_of(size, results, game="smac-sim"):
    study = Study(size, Namespace(game=game, out=Path(), workers=1, ray=None, dry_run=True))
    study.results = results
    return study


def test_the_smoothing_papers_tables_hold_what_its_jobs_saved(tmp_path):
    text = quick("smoothing", tmp_path)
    radii, bounds = rows(text, "Certified radius"), rows(text, "Certified return")
    policies = list(product(["vdn", "qmix", "mappo", "madt"], ["plain", "hardened-0.1"]))
    for (algorithm, stage), radius, bound in zip(policies, radii, bounds, strict=True):
        steps, paper, search = (
            stored(tmp_path, f"{algorithm}/{stage}/seed-0/certified/*/{job}/certificates.json")
            for job in ("steps", "steps-paper", "return")
        )
        least = [f"{each['certificates'][0]['radius']:.4f}" for each in (steps, paper)]
        assert [*radius[1:3], *radius[4::2]] == [algorithm, stage, *least]
        assert bound[5].rstrip("†") == f"{search['certificates'][0]['bounds']['0.05']:.2f}"
        assert bound[6] == f"{search['attacks'][0]['mean_return']:.2f}"
    assert len(rows(text, "Counting votes gives tighter bounds than CROP")) == 2
    assert text.count("\n### ") == 9


def test_the_madt_papers_tables_hold_what_its_jobs_saved(tmp_path):
    text = quick("madt", tmp_path)
    assert "not StarCraft II's" in text
    assert rows(text, "Offline learning")
    for _, quality, _, *cells in rows(text, "Offline learning"):
        for learner, cell in zip(madt_tables.LEARNERS, cells, strict=True):
            played = stored(tmp_path, f"3m/{quality}/{learner}/offline/seed-0/evaluation.json")
            assert cell == f"{played['mean_return']:.2f}"
    for _, sources, padding, _, zero_shot, *_ in rows(text, "A map that was left out"):
        place = f"unseen/3s_vs_3z/{padding}/zero-shot/seed-0"
        played = stored(tmp_path, f"{place}/evaluation.json")
        assert played["env"] == "smac-sim/3s_vs_3z"
        assert zero_shot.startswith(f"{played['mean_return']:.2f}")
        data = stored(tmp_path, f"{place}/settings.json")["data"]
        assert [Path(each["path"]).parent.name for each in data] == sources.split(", ")
    assert len(rows(text, "Ablations")) == 6
    assert text.count("\n### ") == 9


@pytest.mark.parametrize(
    ("pairs", "verdict"),
    [
        ([(2, 1), (1, 1), (math.inf, 5)], "**Held**: 2 for, 0 against, 1 tied"),
        ([(1, 2), (-math.inf, 0)], "**Failed**: 0 for, 2 against"),
        ([(2, 1), (1, 2)], "**Mixed**"),
        ([(math.inf, math.inf), (math.nan, 0)], "**Undecided**: 0 for, 0 against, 1 tied"),
        ([], "**Undecided**"),
    ],
)
def test_a_verdict_follows_from_the_figures(pairs, verdict):
    assert verdict in claim("Title", "a", "b", [("case", *pair) for pair in pairs])


def test_one_breach_in_one_seed_refutes_a_bound():
    case = smoothing_tables.Case("Game", "vdn", "plain", "0.1")

    def verdict(*worst):
        results = {
            case.job("return").replace("*", str(seed)): {
                "bounds": {"0.1": 5, "0.2": "-Infinity"},
                "attacks": [{"worst_return": value}, {"worst_return": -9}],
            }
            for seed, value in enumerate(worst)
        }
        study, margin = (
            study_of(smoothing_paper.Size(), results),
            smoothing_tables.margins("bounds"),
        )
        return smoothing_tables.withstands_pgd(study, "", [case], "return", margin)

    assert "**Held**" in verdict(5, 6, 7)
    assert "**Failed**" in verdict(4.9, 6, 7)


def test_steps_to_win_are_compared_only_where_the_caps_can_tell():
    def curve(*points):
        entries = ("steps", "greedy_win_rate", "greedy_return")
        return {"curve": [dict(zip(entries, (s, w, 20 * w), strict=True)) for s, w in points]}

    results = {
        "runs/smac-sim/3m/scratch/mappo/seed-0": curve((0, 0), (57, 0.4), (100, 0.6), (900, 1)),
        "runs/smac-sim/3m/medium/madt/ppo/seed-0": curve((0, 0.2), (100, 0.4)),
    }
    size = madt_paper.Size(seeds=(0, 1), parts=["online"], online_maps=["3m"], madt_steps=100)
    size = replace(size, online={"steps": 1000, "evaluations": 20})
    text = "\n\n".join(madt_tables.tables(study_of(size, results)))
    mappo = [f"{cell} [n=1]" for cell in ("50", "50", "100", "900", "900")]
    assert rows(text, "Steps to win")[0] == ["3m", "MAPPO", *mappo]
    title = "Pre-trained MADT reaches each win rate sooner than MAPPO, where the caps can tell"
    assert [row[-1] for row in rows(text, title)] == ["for", "against", "against"]


def test_the_real_game_is_certified_without_searches():
    jobs = with_needs(smoothing_paper.jobs_of(smoothing_paper.SIZES["full"], "smac/3m", 0))
    kinds = {job.name.rpartition("/")[2] for job in jobs}
    assert kinds == {"seed-0", "steps", "steps-paper", "wins"}


def test_the_full_madt_grid_takes_the_real_game_throughout():
    size = madt_paper.SIZES["full"]
    recorded = {"tiers": dict.fromkeys(madt_tables.QUALITIES, {"episodes": 1})}  # noqa: RUF024
    results = {f"data/smac/{name}/tiers": recorded for name in (*size.online_maps, "2s3z")}
    plan = madt_paper.Plan(study_of(size, results, "smac"), 0)
    jobs = with_needs(job for part in size.parts for job in getattr(plan, part)())
    assert len({job.name for job in jobs if "/scratch/mappo/" in job.name}) == 18
    assert not [job for job in jobs if "smac-sim" in f"{job.name} {job.arguments}"]
