"""The SMAC simulator beside SMAX. `make bench` passes a Python with JaxMARL. It takes 4 minutes."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import numba
import numpy as np

import marlkit
from marlkit.reports.tables import markdown_table

BATCHES = {"3m": (256, 1024, 4096), "2s3z": (256, 1024, 4096), "27m_vs_30m": (16, 64, 256)}
SECONDS, REPEATS = 1.0, 5


def our_rate(name, copies):
    """Whole episodes of random legal play: resets, observations, masks, state and the choosing."""
    rng = np.random.default_rng(0)
    with marlkit.open_env(f"smac-sim/{name}") as (team, _):
        # Each step takes its random scores from another place in this stock.
        scores = rng.random((copies + 1000, team.spec.size, team.spec.actions), np.float32)
        began, steps = time.perf_counter(), 0
        while time.perf_counter() - began < SECONDS:
            masks, running = team.reset(rng.integers(1 << 32, size=copies)).masks, np.arange(copies)
            while len(running):
                actions = marlkit.greedy_actions(scores[rng.integers(1000) :][: len(masks)], masks)
                frame = team.step(actions, running)
                steps += len(running)
                going = ~(frame.terminated | frame.truncated)
                masks, running = frame.masks[going], running[going]
        return steps / (time.perf_counter() - began)


def compare(name, their_rate):
    """Each side at its best batch size, in turns."""
    sides = our_rate, their_rate
    best = [max(BATCHES[name], key=lambda copies, rate=rate: rate(name, copies)) for rate in sides]
    turns = [
        [rate(name, copies) for rate, copies in zip(sides, best, strict=True)]
        for _ in range(REPEATS)
    ]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    return name, f"{ours:,.0f} ({best[0]})", f"{theirs:,.0f} ({best[1]})", f"{ours / theirs:.1f}×"


if __name__ == "__main__":
    command = sys.argv[1], Path(__file__).with_name("smax.py")
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as smax:

        def smax_rate(name, copies):
            print(name, copies, file=smax.stdin, flush=True)
            return float(next(line for line in smax.stdout if line.startswith("rate")).split()[1])

        our_rate("3m", 1)
        rows = [compare(name, smax_rate) for name in BATCHES]
    print(f"Steps a second (copies), on {numba.config.NUMBA_NUM_THREADS} threads\n")
    print(markdown_table(["Map", "marlkit", "SMAX", "Speed-up"], rows))
