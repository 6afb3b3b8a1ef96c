"""The datasets that the benchmarks learn from, each recorded once into runs/."""

from pathlib import Path

import torch
from loky import get_reusable_executor

import marlkit

RUNS = Path("runs")
SEEDS = (0, 1, 2)
EPISODES = 1000
NO_CLOCK = {"position": "none"}
"""For MADT. When things happen in one game or map says little about another."""


def pool():
    """Two jobs at a time, each on one thread."""
    return get_reusable_executor(2, initializer=torch.set_num_threads, initargs=(1,))


def simulated(name):
    return lambda: marlkit.make_env(f"smac-sim/{name}")


def random_return(name):
    env = simulated(name)
    actions = env().team.spec.actions
    return marlkit.collect(lambda x: torch.zeros(len(x), actions), env, epsilon=1).mean_return


def tier(name, quality):
    """From a MAPPO run with the default options."""
    folder = RUNS / "tiers" / name
    if not (folder / "tiers.json").exists():
        marlkit.collect_tiers(f"smac-sim/{name}", EPISODES, out=folder, overwrite=True)
    return marlkit.load_dataset(folder / quality, env=f"smac-sim/{name}")


def taught(name):
    """From MAPPO after a million steps."""
    folder, env = RUNS / "taught" / name, f"smac-sim/{name}"
    if not folder.exists():
        marlkit.collect(marlkit.train("mappo", env, steps=1_000_000), env, EPISODES).save(folder)
    return marlkit.load_dataset(folder, env=env)
