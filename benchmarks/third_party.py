"""What QMIX and MAPPO earn with default options in other packages' environments."""

import argparse
import os
import time
from functools import partial

import numpy as np

import marlkit
from marlkit.reports.tables import markdown_table

SPREAD = "pettingzoo/mpe/simple_spread-v4"
TARGETS = {
    "gymnasium/CartPole-v1": lambda random_return: 475,
    "gymnasium/Foraging-8x8-2p-2f-coop-v3": lambda random_return: 0.9,
    "pettingzoo/mpe/simple_speaker_listener-v4": lambda random_return: random_return * 2 / 3,
    SPREAD: lambda random_return: random_return * 2 / 3,
}
EPISODES, EVALUATION_SEED = 500, 1000


def play_at_random(name, episodes):
    """The mean return, with nothing of marlkit's in the loop."""
    env, rng, earned = marlkit.make_env(name), np.random.default_rng(0), 0.0
    counts = [env.action_space(agent).n for agent in env.possible_agents]
    # Drawn beforehand, so that only the environment is timed.
    choices = rng.integers(counts, size=(100_003, len(counts)))
    steps = 0
    for seed in range(episodes):
        env.reset(seed=seed)
        while env.agents:
            actions = dict(zip(env.agents, choices[steps % len(choices)].tolist(), strict=True))
            earned += sum(env.step(actions)[1].values())
            steps += 1
    return earned / episodes


def timed(work):
    """Its result, and the seconds on the clock, of CPU here, and of CPU in child processes."""
    before, began = os.times(), time.perf_counter()
    result = work()
    spent = np.subtract(os.times(), before)
    return result, time.perf_counter() - began, spent[:2].sum(), spent[2:4].sum()


def learning(names, algorithms, seeds):
    for name in names:
        random_return = play_at_random(name, EPISODES)
        for algorithm in algorithms:
            runs = [timed(partial(marlkit.train, algorithm, name, seed=seed)) for seed in seeds]
            policies, clock, cpu, _ = zip(*runs, strict=True)
            played = [marlkit.evaluate(each, name, EPISODES, EVALUATION_SEED) for each in policies]
            returns = ", ".join(f"{each.mean_return:.3f}" for each in played)
            figures = [f"{random_return:.3f}", f"{TARGETS[name](random_return):.3f}", returns]
            yield name, algorithm, *figures, f"{max(cpu):.0f}", f"{max(clock):.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TARGETS))
    parser.add_argument("--algorithms", nargs="+", default=["qmix", "mappo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    heads = ["Environment", "Algorithm", "Random", "Target", "By seed", "CPU s", "Clock s"]
    print(markdown_table(heads, list(learning(given.names, given.algorithms, given.seeds))))
