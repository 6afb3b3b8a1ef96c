"""The table of `make bench`. Pass a Python that has BenchMARL, and use a quiet machine."""

import argparse
from functools import partial

import torch

import against_benchmarl
import speed
from marlkit.reports.tables import markdown_table

ALGORITHMS = ("mappo", "qmix")


def parts(python, budget):
    """By name, each measurement and the least speed-up that it aims at."""
    same, defaults = against_benchmarl.same_settings, against_benchmarl.own_defaults
    games = "Checkers-v0", "Switch4-v0", "TrafficJunction10-v0"
    return {
        "same": [(partial(same, python, name), 2) for name in ALGORITHMS],
        "defaults": [(partial(defaults, python, name, budget), 5) for name in ALGORITHMS],
        "collecting": [
            (partial(speed.collecting, 1, 32), 0.8),
            *((partial(speed.collecting, 2, copies), 1.6) for copies in (32, 256)),
        ],
        "certifying": [
            *((partial(speed.certifying, net), 2) for net in ("mlp", "gru")),
            (partial(speed.certifying, "mlp", own_module=True), None),
            (partial(speed.certifying, "mlp", "TrafficJunction10-v0"), 2),
            (speed.proving, 20),
        ],
        "acting": [(partial(speed.acting, episodes), 4) for episodes in (1, 32)],
        "starting": [(speed.helping, 1), (speed.first_update, 1)],
        "stepping": [(partial(speed.stepping, name), 2) for name in games],
    }


def row(measure, target):
    *cells, ratio = measure()
    verdict = "" if target is None else f"{target:g}×" + ", missed" * (ratio < target)
    return *cells, f"{ratio:.{2 if ratio < 10 else 0}f}×", verdict


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--parts", nargs="+", choices=parts(None, None))
    parser.add_argument("--budget", type=float, default=600, help="BenchMARL's seconds of learning")
    given = parser.parse_args()
    known = parts(given.python, given.budget)
    rows = [row(*each) for name in given.parts or known for each in known[name]]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print(markdown_table(["Work", "marlkit", "Baseline", "Speed-up", "Target"], rows))
