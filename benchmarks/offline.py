"""Learning from datasets, played in the simulator: python benchmarks/offline.py [SOURCE ...].

A source is a map, whose good tier is recorded first, or the path of recordings of 3m. From those,
MADT is also fine-tuned. Each job runs on one thread.
"""

import statistics
import sys
import time
from pathlib import Path

import marlkit
from marlkit.reports.tables import markdown_table
from teachers import NO_CLOCK, SEEDS, pool, random_return, tier

LEARNERS = {
    "madt, no clock": ("madt", NO_CLOCK),
    "bc, observation alone": ("bc", {"previous_action": False}),
    **{name: (name, {}) for name in ("madt", "bc", "bcq", "cql", "icq")},
}


def dataset_of(source):
    """It, and its map."""
    is_recording = Path(source).exists()
    return (marlkit.load_dataset(source), "3m") if is_recording else (tier(source, "good"), source)


def measure(source, learner, seed):
    algorithm, options = LEARNERS[learner]
    (data, name), began = dataset_of(source), time.perf_counter()
    policy, env = (
        marlkit.pretrain(algorithm, data, held_out=0.1, seed=seed, **options),
        f"smac-sim/{name}",
    )
    seconds, played = time.perf_counter() - began, marlkit.evaluate(policy, env, 1000)
    figures = [policy.report.held_out_accuracy, played.mean_return, played.win_rate, seconds]
    if options == NO_CLOCK and name != source:
        tuned = marlkit.finetune(policy, env, seed=seed)
        figures.append(marlkit.evaluate(tuned, env, 1000).win_rate)
    return figures


def main(sources):
    for source in sources:
        (data, name), rows = dataset_of(source), []
        jobs = {a: [pool().submit(measure, source, a, s) for s in SEEDS] for a in LEARNERS}
        for algorithm, runs in jobs.items():
            medians = map(statistics.median, zip(*(run.result() for run in runs), strict=True))
            cells = list(map(format, medians, (".1%", ".2f", ".1%", ".0f", ".1%")))
            rows.append([algorithm, *cells, ""][:6])
        print(f"{source}: return {data.mean_return:.2f}; at random, {random_return(name):.2f}\n")
        headings = [
            "Algorithm",
            "Held-out accuracy",
            "Return",
            "Wins",
            "Seconds",
            "Wins, fine-tuned",
        ]
        print(markdown_table(headings, rows), "\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["3m", "2s3z"])
