"""MADT on a team of a size that it has not seen: python benchmarks/transfer.py.

Finished runs are not repeated.
"""

import statistics

import marlkit
from marlkit.reports.tables import markdown_table
from teachers import NO_CLOCK, RUNS, SEEDS, pool, random_return, taught

SOURCES, UNSEEN = ("3m", "5m_vs_6m", "10m_vs_11m"), "8m"
EPISODES, UPDATES_EACH = 500, 400


def measure(padding, seed):
    """The return and win rate with no step of the map, and then after a short fine-tuning."""

    def cached(stage):
        folder = RUNS / "transfer" / f"{padding}-{stage}-{seed}"
        return {"seed": seed, "out": folder, "resume": True}

    env, data = f"smac-sim/{UNSEEN}", list(map(taught, SOURCES))
    options = NO_CLOCK | {"updates": UPDATES_EACH * len(data), "room": env, "padding": padding}
    policy = marlkit.pretrain("madt", data, **options, **cached("pretrained"))
    tuned = marlkit.finetune(policy, env, steps=30_000, **cached("tuned"))
    played = [marlkit.evaluate(each, env, EPISODES) for each in (policy, tuned)]
    return [figure for each in played for figure in (each.mean_return, each.win_rate)]


def row(padding):
    """The median over the seeds, and their range."""
    runs = pool().map(measure, [padding] * len(SEEDS), SEEDS)
    return [padding] + [
        f"{statistics.median(each):{form}} ({min(each):{form}} to {max(each):{form}})"
        for each, form in zip(zip(*runs, strict=True), [".1f", ".0%"] * 2, strict=True)
    ]


if __name__ == "__main__":
    # Before the workers, which would each record them.
    list(map(taught, SOURCES))
    headings = ["Padding", "Zero-shot", "Its wins", "Few-shot", "Its wins"]
    print(markdown_table(headings, map(row, ("blocks", "end"))))
    print(f"\nRandom play earns {random_return(UNSEEN):.1f}.")
