"""Rows of `make bench`: MAPPO and QMIX on simple_spread, beside a Python that has BenchMARL.

The task is mpe2's default: 3 agents, 25 steps, discrete actions. Both sides get torch's number of
threads here.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from scipy.stats import sem

import marlkit
from marlkit.learning.seeds import SeedRange
from rounds import Pace, pace
from third_party import SPREAD, play_at_random

EPISODES, EVALUATION_SEED = 500, 1000

# BenchMARL's defaults, as marlkit's options.
COPIES = 10
COMMON = {"steps": 3_000_000, "round_steps": 6000, "gamma": 0.99, "max_grad_norm": 5}
COMMON |= {"lr": 5e-5, "lr_end": 1, "net": "mlp", "width": 256, "previous_action": False}
# Its batch is 128 steps. Ours is of whole episodes, so both take 125.
BATCH = 125
SETTINGS = {
    "mappo": COMMON | {"epochs": 45, "minibatches": 15, "gae_lambda": 0.9, "entropy": 0},
    "qmix": COMMON
    | {"mixer_width": 32, "td_lambda": 0, "target_rate": 0.005, "buffer_steps": 1_000_000}
    | {"epsilon_start": 0.8, "epsilon_end": 0.01, "exploration": 1 / 3}
    | {"batch_steps": BATCH, "replay_ratio": 1000 * BATCH / 6000},
}
THEIR_CHANGES = {"off_policy_train_batch_size": BATCH, "adam_extra_kwargs": {"fused": True}}


def their_rounds(python, algorithm, **job):
    """What `benchmarl_spread.py` reports after each round."""
    usual = {"seed": 0, "rounds": math.inf, "seconds": math.inf, "evaluation_seeds": []}
    job = usual | {"algorithm": algorithm, "threads": torch.get_num_threads(), "changes": {}} | job
    printed = subprocess.check_output(
        [python, "-W", "ignore", Path(__file__).with_name("benchmarl_spread.py")],
        input=json.dumps(job),
        env=os.environ | {"TQDM_DISABLE": "1"},
        text=True,
    )
    lines = (line.partition(" ") for line in printed.splitlines())
    return [json.loads(rest) for word, _, rest in lines if word == "round"]


def same_settings(python, algorithm, rounds=2, parallel=False):
    """Steps a second over `rounds` rounds, after one that warms each side up.

    If `parallel`, each side steps its environments in worker processes.
    """
    env = marlkit.Copies(SPREAD, copies=COPIES, workers=parallel * min(COPIES, os.cpu_count()))
    ours, weights = pace(algorithm, env, SETTINGS[algorithm], skipped=1, rounds=rounds)
    changes = THEIR_CHANGES | {"parallel_collection": parallel}
    first, *_, last = their_rounds(python, algorithm, rounds=1 + rounds, changes=changes)
    theirs = Pace.between(first["totals"], last["totals"])
    assert ours[1:] == theirs[1:], (ours, theirs)
    assert math.isclose(weights, last["weights"], rel_tol=0.02), (weights, last["weights"])
    note(f"{algorithm}: ours {ours}, {weights} weights; theirs {theirs}, {last['weights']}")
    return (
        f"{algorithm.upper()} on simple_spread, same settings",
        f"{ours.rate:,.0f} steps/s",
        f"BenchMARL: {theirs.rate:,.0f}",
        ours.rate / theirs.rate,
    )


def our_time_to(target, algorithm, budget, seed):
    """The seconds until a round's policy earns `target`, or infinity, and the best return."""
    # Leaves first-call imports out, as the other side's clock does.
    marlkit.train(algorithm, SPREAD, steps=1)
    seconds, returns, resumed = 0.0, [], time.perf_counter()

    def evaluate(metrics, policy):
        nonlocal seconds, resumed
        seconds += time.perf_counter() - resumed
        if metrics["steps"] and "greedy_return" in metrics:
            returns.append(marlkit.evaluate(policy, SPREAD, EPISODES, EVALUATION_SEED).mean_return)
            note(f"marlkit's {algorithm}: {returns[-1]:.1f} after {seconds:.1f} s")
            if returns[-1] >= target or seconds >= budget:
                raise marlkit.StopRun
        resumed = time.perf_counter()

    # These change no learning. They call back as each round's updates end, for one timed episode.
    often = {"evaluations": 1_000_000, "evaluation_episodes": 1}
    marlkit.train(algorithm, SPREAD, seed=seed, callback=evaluate, **often)
    return seconds if returns[-1] >= target else math.inf, max(returns)


def own_defaults(python, algorithm, budget=240, seed=0):
    """The time to BenchMARL's best greedy return within about `budget` seconds of its learning.

    Each side is evaluated after each of its rounds, on the same episodes, with its clock stopped.
    """
    seeds = SeedRange.EVALUATION.derive_seeds(EVALUATION_SEED, EPISODES).tolist()
    rounds = their_rounds(python, algorithm, seconds=budget, seed=seed, evaluation_seeds=seeds)
    curve = [(statistics.mean(each["returns"]), each["totals"][0]) for each in rounds]
    for each, (earned, seconds) in zip(rounds, curve, strict=True):
        error = sem(each["returns"])
        note(f"BenchMARL's {algorithm}: {earned:.1f} ± {error:.1f} after {seconds:.1f} s")
    target, theirs = max(curve, key=lambda point: point[0])
    ours, best = our_time_to(target, algorithm, budget, seed)
    return (
        f"{algorithm.upper()} on simple_spread, own defaults, to a return of {target:.1f} "
        f"(random play: {play_at_random(SPREAD, EPISODES):.0f})",
        f"{ours:.1f} s" if math.isfinite(ours) else f"only {best:.1f}",
        f"BenchMARL: {theirs:.1f} s",
        theirs / ours,
    )


def note(line):
    print(line, file=sys.stderr, flush=True)
