"""MAPPO and QMIX in the SMAC simulator, at the settings of JaxMARL's baselines for SMAX.

Those are not on PyPI, so they are run by hand. This takes about a minute.
"""

import argparse
import math

import torch

from marlkit.reports.tables import markdown_table
from rounds import pace

COMMON = {"steps": 10_000_000, "net": "gru", "gamma": 0.99}
SETTINGS = {
    # Two dense layers and a GRU, in the actor and in the critic.
    "mappo": COMMON
    | {"width": 128, "layers": 3, "round_steps": 128 * 128, "epochs": 4, "minibatches": 4}
    | {"lr": 2e-3, "gae_lambda": 0.95, "entropy": 0, "max_grad_norm": 0.25},
    "qmix": COMMON
    | {"width": 64, "layers": 2, "mixer_width": 32, "round_steps": 16 * 128}
    | {"batch_steps": 32 * 128, "replay_ratio": 16, "buffer_steps": 5000 * 128}
    | {"lr": 5e-5, "td_lambda": 0, "exploration": 0.1},
}
UPDATES = {"mappo": 16, "qmix": 8}
"""For each round of `round_steps`."""
SKIPPED = {"mappo": 2, "qmix": 4}
"""Until the episodes' length is known, and the buffer holds a whole batch."""
ROUNDS = {"mappo": 5, "qmix": 30}


def measure(algorithm, name, rounds=None):
    env, options = f"smac-sim/{name}", SETTINGS[algorithm]
    rounds = rounds or ROUNDS[algorithm]
    found, _ = pace(algorithm, env, options, skipped=SKIPPED[algorithm], rounds=rounds)
    # A round is of whole episodes, so its size is near `round_steps`, and not exactly that.
    updates = found.updates * options["round_steps"] / found.steps
    assert math.isclose(updates, UPDATES[algorithm], rel_tol=0.1), found
    batch = found.learned / found.updates
    return algorithm.upper(), name, f"{found.rate:,.0f}", f"{updates:.1f}", f"{batch:,.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--maps", nargs="+", default=["3m", "2s3z"])
    parser.add_argument("--rounds", type=int, help="how many are timed")
    given = parser.parse_args()
    rows = [measure(each, name, given.rounds) for each in given.algorithms for name in given.maps]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    headings = ["Algorithm", "Map", "Steps a second", "Updates a round", "Steps in a batch"]
    print(markdown_table(headings, rows))
