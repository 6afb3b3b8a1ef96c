"""What each algorithm earns with its default options. Name environments to measure only those.

Each job runs on one thread.
"""

import statistics
import sys
import time

import marlkit
from marlkit.reports.tables import markdown_table
from teachers import SEEDS, pool

ALGORITHMS = {
    "Checkers-v0": ("vdn", "qmix", "mappo"),
    "Switch2-v0": ("vdn", "qmix", "mappo"),
    "smac-sim/3m": ("qmix", "mappo"),
    "smac-sim/2s3z": ("qmix", "mappo"),
}


def measure(algorithm, env):
    """The win rate where there is one, and otherwise the return."""
    scores, seconds = [], []
    for seed in SEEDS:
        began = time.perf_counter()
        policy = marlkit.train(algorithm, env, seed=seed)
        seconds.append(time.perf_counter() - began)
        played = marlkit.evaluate(policy, env, episodes=1000)
        scores.append(played.mean_return if played.win_rate is None else played.win_rate)
    each = ", ".join(f"{value:.2f}" for value in scores)
    return env, algorithm, f"{statistics.median(scores):.2f}", each, f"{max(seconds):.0f} s"


if __name__ == "__main__":
    jobs = [(algorithm, env) for env in sys.argv[1:] or ALGORITHMS for algorithm in ALGORITHMS[env]]
    rows = pool().map(measure, *zip(*jobs, strict=True))
    print(markdown_table(["Environment", "Algorithm", "Median", "Seeds 0, 1, 2", "Slowest"], rows))
