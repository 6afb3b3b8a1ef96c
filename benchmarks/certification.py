"""What trained and hardened policies certify at: python benchmarks/certification.py [PART ...].

The parts are checkers, wins and crop. Each job runs on one thread, and keeps its policies in
runs/certification, so that a second run only certifies.
"""

import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from loky import get_reusable_executor

import marlkit
from marlkit import SmoothedPolicy
from marlkit.reports.tables import markdown_table

RUNS = Path("runs/certification")
HARDENED_AT = {"Checkers-v0": 0.1, "smac-sim/3m": 0.15}
OPTIONS = {"max_return_loss": 0.2}
SIGMAS = (0.02, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6)


def kept(name, make):
    """The policy that `make(out=folder)` gives, and the seconds that it took."""
    folder = RUNS / name.replace("/", "-")
    if not (folder / "run.json").exists():
        make(out=folder, overwrite=True)
    return marlkit.load_policy(folder), json.loads((folder / "run.json").read_text())["seconds"]


def trained(algorithm, env, seed=0):
    def make(**run):
        if algorithm != "madt":
            return marlkit.train(algorithm, env, seed=seed, **run)
        data = marlkit.collect(trained("mappo", env, seed)[0], env, seed=seed)
        return marlkit.pretrain("madt", data, seed=seed, updates=500, batch_steps=512, **run)

    return kept(f"{algorithm}-{env}-{seed}", make)


def hardened(algorithm, env, seed=0):
    teacher, sigma = trained(algorithm, env, seed)[0], HARDENED_AT[env]
    name = f"{algorithm}-{env}-{seed}-hardened"
    return kept(name, lambda **run: marlkit.harden(teacher, env, sigma, seed, **OPTIONS, **run))


def bound(found, radius, deployed=False):
    bounds, finished = (
        (found.deployed_bounds, found.deployed_finished)
        if deployed
        else (found.bounds, found.finished)
    )
    return f"{bounds[radius]:.2f}" + "*" * (not finished[radius])


def checkers(seed):
    env = "Checkers-v0"
    (teacher, training), (student, hardening) = (
        trained("vdn", env, seed),
        hardened("vdn", env, seed),
    )
    row = [seed, f"{marlkit.evaluate(teacher, env, 1).mean_return:.2f}", f"{training:.0f} s"]
    before = SmoothedPolicy(teacher, 0.1, seed=0).certify_return(env, [0.2])
    row += [bound(before, 0.2), f"{hardening:.0f} s"]
    for sigma in (0.1, 0.15):
        found = SmoothedPolicy(student, sigma, seed=0).certify_return(env, [0.2])
        row += [f"{bound(found, 0.2)}, {bound(found, 0.2, True)}", f"{found.seconds:.1f} s"]
    return row


def half_wins(algorithm):
    env, cells = "smac-sim/3m", []

    def budget(policy, sigma, seed):
        smoothed = SmoothedPolicy(policy, sigma, votes=1, seed=seed)
        return smoothed.certify_expected_return(env, episodes=2000, seed=seed).half_wins_budget

    for policy, _ in (trained(algorithm, env), hardened(algorithm, env)):
        # σ is chosen on other episodes than those that certify it.
        best = max(SIGMAS, key=lambda sigma, policy=policy: budget(policy, sigma, seed=1))
        cells.append((budget(policy, best, 0), best, marlkit.evaluate(policy, env, 1000).win_rate))
    shown = [f"{budget:.3f} (σ={sigma:g}), {wins:.0%}" for budget, sigma, wins in cells]
    return algorithm, *shown, f"{cells[1][0] / cells[0][0]:.1f}×"


class Climbing(gymnasium.Wrapper):
    """Pays for the chicken's progress too, since random play never crosses the road."""

    def step(self, action):
        before = int(self.unwrapped.ale.getRAM()[14])
        observation, reward, *rest = self.env.step(action)
        climbed = 0 if reward else int(observation[14]) - before
        return observation, reward + climbed / 170, *rest


def freeway():
    settings = {"obs_type": "ram", "repeat_action_probability": 0.0, "max_episode_steps": 100}
    return gymnasium.make("ale_py:ALE/Freeway-v5", **settings)


def against_crop(sigma):
    source = marlkit.Copies(lambda: Climbing(freeway()), copies=8)
    policy, _ = kept(
        "Freeway", lambda **run: marlkit.train("vdn", source, net="mlp", steps=60_000, **run)
    )
    radii = (sigma * np.array([0.02, 0.1, 0.25, 0.5, 1, 2])).tolist()
    rows = []
    for method in ("sound", "crop"):
        found = SmoothedPolicy(policy, sigma, seed=0).certify_return(
            freeway, radii, method=method, horizon=100, least_reward=0
        )
        rows.append([sigma, method, *(bound(found, radius) for radius in radii)])
    return rows


def main(parts):
    pool = get_reusable_executor(2, initializer=torch.set_num_threads, initargs=(1,))
    if "checkers" in parts:
        headings = ["Seed", "VDN", "Training", "Bound before", "Hardening"]
        headings += ["After, σ=0.1", "Search", "After, σ=0.15", "Search"]
        print(markdown_table(headings, pool.map(checkers, range(5))), "\n", flush=True)
    if "wins" in parts:
        # In this order, MADT's teacher is ready before it is needed.
        rows = pool.map(half_wins, ["mappo", "vdn", "qmix", "madt"])
        print(markdown_table(["Teacher", "Before", "Hardened", "Gain"], rows), "\n", flush=True)
    if "crop" in parts:
        headings = ["σ", "Method", "σ/50", "σ/10", "σ/4", "σ/2", "σ", "2σ"]
        print(markdown_table(headings, against_crop(1.0) + against_crop(5.0)))


if __name__ == "__main__":
    main(sys.argv[1:] or ["checkers", "wins", "crop"])
