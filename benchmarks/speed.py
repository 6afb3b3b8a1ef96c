"""Rows of `make bench` whose baselines run in this process: the work, both figures, their ratio."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import nn

import marlkit
from marlkit_wrappers.ma_gym import real_env
from third_party import SPREAD, play_at_random

SAMPLES, SIGMA = 10_000, 0.1
MARLKIT = sys.executable, "-m", "marlkit"


def median_seconds(repeats, **jobs):
    """Time the jobs in turns, so that a busy moment slows them all. A first run warms each up."""
    seconds = defaultdict(list)
    for _ in range(repeats + 1):
        for name, job in jobs.items():
            began = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def stepping(name, copies=256):
    """Whole episodes of random play, resets included. Ours also builds masks and the state."""
    real, steps = real_env(f"ma-gym/{name}"), {}
    with marlkit.open_env(name) as (team, _):
        spec = team.spec
        actions = np.random.default_rng(0).integers(
            spec.actions, size=(spec.horizon, copies, spec.size)
        )
        episodes = actions.swapaxes(0, 1)[:32].tolist()

        def ours():
            team.reset(np.arange(copies))
            running, steps["ours"] = np.arange(copies), 0
            for chosen in actions:
                frame = team.step(chosen.take(running, 0), running)
                steps["ours"] += len(running)
                running = running[~(frame.terminated | frame.truncated)]
                if not len(running):
                    break

        def theirs():
            steps["theirs"] = 0
            for episode in episodes:
                real.reset()
                for chosen in episode:
                    steps["theirs"] += 1
                    if all(real.step(chosen)[2]):
                        break

        seconds = median_seconds(9, ours=ours, theirs=theirs)
    fast, slow = (steps[side] / seconds[side] for side in ("ours", "theirs"))
    return f"Stepping {name}", f"{fast:,.0f} steps/s", f"ma-gym: {slow:,.0f}", fast / slow


def collecting(processes, copies, episodes=2048):
    """A whole call of `collect`, with the workers' start. Two are compared with one process."""
    policy = marlkit.train("mappo", SPREAD, steps=100)

    def collect(workers):
        return lambda: marlkit.collect(
            policy, marlkit.Copies(SPREAD, copies=copies, workers=workers), episodes
        )

    if processes == 1:
        baseline, jobs = "Stepped bare", (collect(0), lambda: play_at_random(SPREAD, episodes))
    else:
        baseline, jobs = "One process", (collect(processes), collect(0))
    seconds = median_seconds(3, ours=jobs[0], theirs=jobs[1])
    ours, theirs = (25 * episodes / seconds[side] for side in ("ours", "theirs"))
    work = f"Collecting from {copies} copies of simple_spread, {processes} process"
    work += "es" * (processes > 1)
    return work, f"{ours:,.0f} steps/s", f"{baseline}: {theirs:,.0f}", ours / theirs


@torch.no_grad()
def acting(episodes, context=32):
    """One step with a full cache, beside the same network on the latest `context` steps."""
    policy = marlkit.train("madt", "Checkers-v0", steps=100, context=context)
    batch = marlkit.Batch.pad(
        list(marlkit.collect(policy, "Checkers-v0", episodes)), reads_state=False
    )
    window, latest = (
        batch.observation.steps(0, context),
        batch.observation.steps(context, context + 1),
    )
    _, memory = policy(window, policy.initial_memory(episodes, policy.spec.size))
    seconds = median_seconds(
        200, ours=lambda: policy(latest, memory), theirs=lambda: policy.scores(window)
    )
    return in_milliseconds(
        f"MADT acting with a context of {context}, {episodes} episode{'s' * (episodes > 1)}",
        "Recomputing the window",
        seconds,
    )


def in_milliseconds(work, baseline, seconds):
    ours, theirs = seconds["ours"] * 1e3, seconds["theirs"] * 1e3
    return work, f"{ours:.3g} ms", f"{baseline}: {theirs:.3g} ms", theirs / ours


def helping(limit=0.5):
    command = [*MARLKIT, "--help"]
    return against_limit("`marlkit --help`", lambda: subprocess.check_output(command), limit)


def first_update(limit=6):
    """Until the second row of metrics, which follows the whole first round of updates."""

    def job():
        with tempfile.TemporaryDirectory() as folder:
            command = [*MARLKIT, "train", "qmix", "smac-sim/3m", "--out", folder]
            metrics = Path(folder, "metrics.jsonl")
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
                while not metrics.exists() or metrics.read_bytes().count(b"\n") < 2:
                    assert run.poll() is None
                    time.sleep(0.01)
                run.kill()

    return against_limit("The first updates of a warm `marlkit train qmix smac-sim/3m`", job, limit)


def against_limit(work, job, limit):
    seconds = median_seconds(3, ours=job)["ours"]
    return work, f"{seconds:.2f} s", f"A limit of {limit:g} s", limit / seconds


class PlainNetwork(nn.Module):
    """The layers of marlkit's default actor, without its input scaling, id and previous action."""

    def __init__(self, net, features, actions, width=64):
        super().__init__()
        self.first = nn.Linear(features, width)
        self.second = nn.GRUCell(width, width) if net == "gru" else nn.Linear(width, width)
        self.head = nn.Linear(width, actions)
        self.recurrent = net == "gru"

    def forward(self, features, hidden=None):
        encoded = self.first(features).relu()
        if self.recurrent:
            return self.head(self.second(encoded, hidden))
        return self.head(self.second(encoded).relu())


@torch.no_grad()
def one_pass(network, clean, hidden=None):
    noisy = clean + SIGMA * torch.randn(SAMPLES, *clean.shape)
    chosen = network(noisy.flatten(0, 1), hidden).argmax(-1).view(SAMPLES, -1)
    return [agent.bincount() for agent in chosen.T]


def certifying(net, name="Checkers-v0", own_module=False):
    """Ours also draws 1,001 votes, audits the policy and works out the radii."""
    observations, _ = marlkit.make_env(name).reset(seed=0)
    clean = torch.from_numpy(np.stack([seen["observation"] for seen in observations.values()]))
    policy = marlkit.train("mappo", name, steps=2000, net=net)
    plain = PlainNetwork(net, clean.shape[1], policy.spec.actions)
    smoothed = marlkit.SmoothedPolicy(plain if own_module else policy, SIGMA, SAMPLES)
    steps = [smoothed.certify_step(observations)]
    hidden = torch.zeros(SAMPLES * len(clean), 64)

    seconds = median_seconds(
        60,
        ours=lambda: steps.append(smoothed.certify_step(observations, steps[-1].memory)),
        theirs=lambda: one_pass(plain, clean, hidden),
    )
    work = f"A certified step on {name}, {'a plain module' if own_module else net.upper()}"
    return in_milliseconds(work, "One torch pass", seconds)


def proving(name="Checkers-v0"):
    """A radius of σ for a distilled MLP, beside one pass at each step of its episode."""
    teacher = marlkit.train("mappo", name, steps=150_000)
    student = marlkit.harden(teacher, name, SIGMA, steps=0, width=64, max_return_loss=1)
    smoothed = marlkit.SmoothedPolicy(student, SIGMA, SAMPLES)
    steps = torch.from_numpy(marlkit.collect(student, name, 1, greedy=True)[0].features[:-1])
    plain = PlainNetwork("mlp", steps.shape[-1], student.spec.actions)
    certificate = smoothed.certify(name, radius=SIGMA)
    assert (certificate.radius, len(certificate.steps)) == (SIGMA, len(steps))
    seconds = median_seconds(
        15,
        ours=lambda: smoothed.certify(name, radius=SIGMA),
        theirs=lambda: [one_pass(plain, clean) for clean in steps],
    )
    work = f"An episode of {name} at a preset radius of σ"
    return in_milliseconds(work, f"{len(steps)} torch passes", seconds)
