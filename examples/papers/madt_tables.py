"""The tables of madt_paper.py, and the figures that decide each claim."""

import math
import statistics
from itertools import product

from papers.claims import claim, table

LEARNERS = ("madt", "bc", "bcq", "cql", "icq")
QUALITIES = ("poor", "medium", "good")
STARTS = ("medium", "good")
"""The qualities that MADT is fine-tuned from."""
METHODS = ("ppo", "reinforce", "supervised")
INPUTS = {
    "with-return": {"return_to_go": True},
    "with-action": {"previous_action": True},
    "with-both": {"return_to_go": True, "previous_action": True},
}
PADDINGS = ("blocks", "end")
WIN_RATES = (0.2, 0.4, 0.6, 0.8, 1.0)


def tables(study):
    parts = {"offline": offline, "online": online, "transfer": transfer, "ablations": ablations}
    for part in study.size.parts:
        yield from parts[part](study)


def job(study, *path):
    return "/".join(["runs", study.game, *path, "seed-*"])


def data(study, name, kind):
    return study.results.get(f"data/{study.game}/{name}/{kind}", {})


def played(study, pattern, task=None):
    """The mean return and the win rate."""
    cells = [
        study.cell(pattern, of_task(name, task), form)
        for name, form in (("mean_return", ".2f"), ("win_rate", ".0%"))
    ]
    return ", ".join(filter(None, cells))


def of_task(name, task):
    return lambda result: (result if task is None else result["tasks"][task])[name]


def offline(study):
    def run(name, quality, learner):
        return job(study, name, quality, learner, "offline")

    def earned(*place):
        return study.median(run(*place), "mean_return")

    recorded = {name: data(study, name, "tiers") for name in study.size.offline_maps}
    sets = {
        (name, quality): tier["mean_return"]
        for name, found in recorded.items()
        for quality, tier in found.get("tiers", {}).items()
        if tier["episodes"]
    }
    rows = [
        [*key, f"{mean:.2f}", *(study.cell(run(*key, each), "mean_return") for each in LEARNERS)]
        for key, mean in sets.items()
    ]
    notes = [f"{name}: {note}" for name, each in recorded.items() for note in each.get("notes", [])]
    note = f"Greedy returns after {study.size.offline['updates']:,} updates of each learner."
    headings = ["Map", "Data", "Its return", *map(str.upper, LEARNERS)]
    yield table("Offline learning", "\n\n".join([note, *notes]), headings, rows, 3)
    yield claim(
        "MADT outperforms BC, BCQ, CQL and ICQ",
        "MADT's return",
        "The baseline's",
        [
            (", ".join([*key, other]), earned(*key, "madt"), earned(*key, other))
            for key in sets
            for other in LEARNERS[1:]
        ],
    )
    yield claim(
        "MADT surpasses its data",
        "MADT's return",
        "The data's",
        [(", ".join(key), earned(*key, "madt"), mean) for key, mean in sets.items()],
    )


def until(steps, result):
    """The greedy evaluations, up to the first one at `steps` or later."""
    curve = result["curve"]
    return curve[: next((n + 1 for n, row in enumerate(curve) if row["steps"] >= steps), None)]


def along(steps):
    """The mean of the greedy returns, which rewards learning early."""
    return lambda result: statistics.fmean(row["greedy_return"] for row in until(steps, result))


def online(study):
    size, mappo, scratch = study.size, ("scratch", "mappo"), ("scratch", "madt")
    every = size.online["steps"] // size.online["evaluations"]

    def steps_to(rate):
        """When the evaluation was due. The round's overshoot would break ties between learners."""

        def figure(result):
            steps = (row["steps"] for row in result["curve"] if row["greedy_win_rate"] >= rate)
            return min((each - each % every for each in steps), default=math.inf)

        return figure

    runs = {"MAPPO": mappo, "MADT from scratch": scratch}
    runs |= {f"MADT from {quality} data": (quality, "madt", "ppo") for quality in STARTS}
    rows = [
        [
            name,
            label,
            *(study.cell(job(study, name, *path), steps_to(rate), ",.0f") for rate in WIN_RATES),
        ]
        for name in size.online_maps
        for label, path in runs.items()
    ]
    note = (
        f"Steps until a share of {size.episodes} greedy episodes is won, checked every "
        f"{every:,}. `inf` is not within "
        f"{size.online['steps']:,} steps for MAPPO, or {size.madt_steps:,} for MADT. The steps "
        "that made the data are not counted."
    )
    headings = ["Map", "Learner", *(f"{rate:.0%}" for rate in WIN_RATES)]
    yield table("Steps to win", note, headings, rows, 2)

    def against(other):
        for name, quality, rate in product(size.online_maps, STARTS, WIN_RATES):
            theirs = study.median(job(study, name, *other), steps_to(rate))
            ours = study.median(job(study, name, quality, "madt", "ppo"), steps_to(rate))
            # Had it gone on, MADT might still have been the first.
            if not (ours == math.inf and theirs > size.madt_steps):
                yield f"{name}, {quality}, {rate:.0%}", theirs, ours

    title = "Pre-trained MADT reaches each win rate sooner than {}, where the caps can tell"
    yield claim(title.format("MAPPO"), "MAPPO's steps", "MADT's", against(mappo))
    yield claim(title.format("from scratch"), "Steps from scratch", "Pre-trained", against(scratch))


def transfer(study):
    size, few_shot = study.size, job(study, "seen", "few-shot")
    rows = [
        [
            name,
            format(data(study, name, "best").get("mean_return", math.nan), ".2f"),
            played(study, job(study, "seen", "offline"), task),
            played(study, few_shot, task),
            played(study, job(study, "seen", name, "scratch")),
        ]
        for task, name in enumerate(size.seen)
    ]
    note = f"Return and wins. Online learners play {size.few_shot_steps:,} steps for each map."
    headings = ["Map", "The data", "Pre-trained", "Few-shot", "From scratch"]
    yield table("One model for several maps", note, headings, rows, 2)
    yield claim(
        "With few steps, the universal model beats one from scratch",
        "Few-shot return",
        "From scratch",
        [
            (
                name,
                study.median(few_shot, of_task("mean_return", task)),
                study.median(job(study, "seen", name, "scratch"), "mean_return"),
            )
            for task, name in enumerate(size.seen)
        ],
    )

    chance = {
        name: data(study, name, "random").get("mean_return", math.nan) for name in size.unseen
    }
    cases = [(name, padding) for name in size.unseen for padding in PADDINGS]
    rows = [
        [
            name,
            ", ".join(size.unseen[name]),
            padding,
            f"{chance[name]:.2f}",
            *(
                played(study, job(study, "unseen", name, padding, s))
                for s in ("zero-shot", "few-shot")
            ),
            played(study, job(study, "unseen", name, "scratch")),
        ]
        for name, padding in cases
    ]
    headings = [
        "Map",
        "Pre-trained on",
        "Padding",
        "Random",
        "Zero-shot",
        "Few-shot",
        "From scratch",
    ]
    yield table("A map that was left out", f"{note} The paper pads at the end.", headings, rows, 4)
    yield claim(
        "The universal model helps on a map that it has not seen",
        "Zero-shot return",
        "Random play's",
        [
            (
                f"{name}, {padding}",
                study.median(job(study, "unseen", name, padding, "zero-shot"), "mean_return"),
                chance[name],
            )
            for name, padding in cases
        ],
    )


def ablations(study):
    name, steps = study.size.ablation_map, study.size.ablation_steps
    runs = {method: job(study, name, "medium", "madt", method) for method in METHODS}
    runs |= {f"ppo, {inputs}": job(study, name, "medium", inputs, "ppo") for inputs in INPUTS}

    def at(index, figure="greedy_return"):
        return lambda result: until(steps, result)[index][figure]

    def gain(result):
        return at(-1)(result) - at(0)(result)

    def versus(better, worse, figure):
        medians = (study.median(runs[each], figure) for each in (better, worse))
        return (f"{better} against {worse}", *medians)

    figures = [(at(0),), (along(steps),), (at(-1),), (at(-1, "greedy_win_rate"), ".0%")]
    rows = [[label, *(study.cell(run, *each) for each in figures)] for label, run in runs.items()]
    note = (
        f"MADT on {name}, pre-trained on medium data and fine-tuned for {steps:,} steps. It reads "
        "observations, and as labelled also the return to go and its last action."
    )
    headings = ["Fine-tuning", "First return", "Mean return", "Last return", "Last wins"]
    yield table("Ablations", note, headings, rows)
    columns = "Mean return along the curve", "The other's"
    yield claim("PPO beats REINFORCE", *columns, [versus("ppo", "reinforce", along(steps))])
    pairs = [("ppo", "ppo, with-return"), ("ppo, with-action", "ppo, with-both")]
    cases = [versus(*pair, along(steps)) for pair in pairs]
    yield claim("The return to go harms fine-tuning", *columns, cases)
    title = "Supervised fine-tuning does not improve the policy as PPO does"
    yield claim(title, "Gain in return", "The other's", [versus("ppo", "supervised", gain)])
