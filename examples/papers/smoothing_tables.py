"""The tables of smoothing_paper.py, and the figures that decide each claim."""

import math
import re
from typing import NamedTuple

from marlkit.experiments.axes import folder_name
from papers.claims import claim, table

CERTIFIED = re.compile(r"runs/([^/]+)/([^/]+)/([^/]+)/seed-\d+/certified/sigma-([^/]+)/")
LABELS = ["Environment", "Algorithm", "Policy", "σ"]


class Case(NamedTuple):
    env: str
    algorithm: str
    stage: str
    sigma: str

    @property
    def run(self):
        return f"runs/{folder_name(self.env)}/{self.algorithm}/{self.stage}/seed-*"

    def job(self, label):
        return f"{self.run}/certified/sigma-{self.sigma}/{label}"

    def __str__(self):
        return f"{self.env}, {self.algorithm}, {self.stage}, σ={self.sigma}"


def tables(study):
    envs = {folder_name(env): env for env in study.size.envs}
    found = dict.fromkeys(m.groups() for m in map(CERTIFIED.match, study.results) if m)
    cases = [Case(envs[env], *rest) for env, *rest in found]
    yield from (each(study, cases) for each in (returns, radii, bounds, papers_bounds, wins))
    yield "## The paper's claims"
    yield from papers_claims(study, [case for case in cases if case.stage == "plain"])
    yield "## marlkit's claims"
    yield from own_claims(study, cases)


def bound(index):
    return lambda result: list(result["bounds"].values())[index]


def attacked(index):
    return lambda result: result["attacks"][index]["mean_return"] if result["attacks"] else None


def papers_margins(result):
    """The worst return under PGD, less the return that was claimed for it."""
    attacks = result["attacks"] if result["finished"] else []
    return min((each["worst_return"] - result["least_return"] for each in attacks), default=None)


def margins(kind):
    """The same for our `kind` of bounds, at whichever radius it is least."""

    def figure(result):
        pairs = zip(result["attacks"], (result[kind] or {}).values(), strict=False)
        return min((each["worst_return"] - float(least) for each, least in pairs), default=None)

    return figure


def returns(study, cases):
    rows = [
        [*case[:3], *(study.cell(case.run, name) for name in ("mean_return", "hardened_return"))]
        for case in {case.run: case for case in cases}.values()
    ]
    note = "Greedy play without noise. A hardened policy's vote is at the σ that its name gives."
    return table("Returns", note, [*LABELS[:3], "Return", "Of the vote"], rows, 3)


def radii(study, cases):
    columns = {
        "Ours, least": ("steps", "radius"),
        "Ours, mean": ("steps", "mean_step"),
        "Paper's, least": ("steps-paper", "radius"),
        "Paper's, mean": ("steps-paper", "mean_step"),
    }
    rows = [
        [*case, *(study.cell(case.job(job), name, ".4f") for job, name in columns.values())]
        for case in cases
    ]
    note = (
        "For each agent at each step, over the steps of one episode. Ours covers every agent and, "
        "for a policy with memory, an attack on all the steps that it remembers. The paper's "
        "Algorithm 2 covers the selected agents at one step, and is no guarantee."
    )
    return table("Certified radius", note, [*LABELS, *columns], rows, 4)


def bounds(study, cases):
    def starred(job, n):
        finished = study.values(job, lambda result: list(result["finished"].values())[n])
        return study.cell(job, bound(n)) + "†" * (not all(finished))

    rows = [
        [
            *case,
            f"{share * float(case.sigma):g}",
            starred(case.job("return"), n),
            study.cell(case.job("return"), attacked(n)),
            starred(case.job("return-crop"), n),
        ]
        for case in cases
        for n, share in enumerate(study.size.radii)
    ]
    note = (
        "The least return of the ideal smoothed policy, and the vote's mean return under PGD. "
        f"† marks a search that met its limit of {study.size.seconds:g} s in some seed: the bound "
        "holds, and is loose."
    )
    return table("Certified return", note, [*LABELS, "Radius", "Ours", "PGD", "CROP"], rows, 5)


def papers_bounds(study, cases):
    figures = [("radius", ".4f"), ("least_return", ".2f"), (attacked(0), ".2f")]
    rows = []
    for case in cases:
        job = case.job("return-paper")
        cut = "†" * (not all(study.values(job, "finished")))
        rows.append([*case, *(study.cell(job, *figure) + cut for figure in figures)])
    note = (
        "Algorithm 3 finds a radius of its own, and is no guarantee. † marks a search that met its "
        "limit in some seed: a longer one could only lower the radius and the return, which is "
        "`inf` until it has ended an episode."
    )
    headings = [*LABELS, "Radius", "Return", "PGD"]
    return table("Certified return, by the paper's method", note, headings, rows, 4)


def wins(study, cases):
    figures = [("win_rate", ".0%"), ("half_wins_budget", ".3f")]
    rows = [[*case, *(study.cell(case.job("wins"), *each) for each in figures)] for case in cases]
    note = "With one vote: the total budget at which half the games are certified as wins."
    return table("Certified wins", note, [*LABELS, "Wins", "Budget"], rows, 4)


def papers_claims(study, cases):
    def compared(what, job, figure, larger, smaller):
        return [
            (
                f"{case.env}, σ={case.sigma}, {what}",
                study.median(case._replace(algorithm=larger).job(job), figure),
                study.median(case._replace(algorithm=smaller).job(job), figure),
            )
            for case in cases
            if case.algorithm == larger
        ]

    def finished(name):
        return lambda result: result[name] if result["finished"] else None

    def gap(result):
        means = [mean for mean in result["mean_agents"] if mean is not None]
        return max(means) - min(means) if means else None

    yield claim(
        "Counting votes gives tighter bounds than CROP",
        "Our bound",
        "CROP's",
        [
            (
                f"{case}, radius {share:g}σ",
                study.median(case.job("return"), bound(n)),
                study.median(case.job("return-crop"), bound(n)),
            )
            for case in cases
            for n, share in enumerate(study.size.radii)
        ],
    )
    yield claim(
        "VDN earns more than QMIX",
        "VDN's return",
        "QMIX's",
        compared(
            "Algorithm 3, if finished", "return-paper", finished("least_return"), "vdn", "qmix"
        )
        + compared("smoothed play", "steps-paper", "episode_return", "vdn", "qmix"),
    )
    yield claim(
        "QMIX is more robust than VDN",
        "QMIX's radius",
        "VDN's",
        compared("Algorithm 3, if finished", "return-paper", finished("radius"), "qmix", "vdn")
        + compared("mean of Algorithm 2", "steps-paper", "mean_step", "qmix", "vdn"),
    )
    yield claim(
        "VDN's agents differ more in robustness than QMIX's",
        "Range of VDN's agents' mean radii",
        "Of QMIX's",
        compared("Corollary 1", "steps-paper", gap, "vdn", "qmix"),
    )
    yield claim(
        "Selecting agents lifts a step's radius above the weakest agent's",
        "Mean radius, selected agents",
        "All agents",
        [
            (
                case,
                *(study.median(case.job("steps-paper"), f) for f in ("mean_step", "mean_weakest")),
            )
            for case in cases
        ],
    )
    title = "Algorithm 3's return withstands PGD, where it finished"
    yield withstands_pgd(study, title, cases, "return-paper", papers_margins)


def own_claims(study, cases):
    title = "The deployed vote's bound withstands PGD"
    yield withstands_pgd(study, title, cases, "return", margins("deployed_bounds"))
    title = "The vote also keeps the ideal policy's bound under PGD, which is not guaranteed"
    yield withstands_pgd(study, title, cases, "return", margins("bounds"))
    yield claim(
        "Hardening raises the certified return at the largest radius",
        "Hardened",
        "Plain",
        [
            (
                case,
                study.median(case.job("return"), bound(-1)),
                study.median(case._replace(stage="plain").job("return"), bound(-1)),
            )
            for case in cases
            if case.stage != "plain"
        ],
    )


def withstands_pgd(study, title, cases, label, margin):
    """By the worst seed, since one breach refutes a bound. Sums differ in their last digits."""
    least = {case: min(study.values(case.job(label), margin), default=math.nan) for case in cases}
    figures = [(case, round(value, 3), 0) for case, value in least.items()]
    return claim(title, "Worst return less the bound", "Zero", figures, ties_hold=True)
