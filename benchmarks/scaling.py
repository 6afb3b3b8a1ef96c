"""Every function and command at a size n and at 10n, on one thread (on Linux).

Each measurement has a process of its own. In the part "start" that is a whole command, and in the
others a fork with the imports done. Seconds are of CPU. It all takes about ten minutes.
"""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import marlkit
from marlkit.cli.main import main as command_line
from marlkit.reports.tables import markdown_table
from watching import forked, started

ENVS = {
    "checkers": "Checkers-v0",
    "battle": "smac-sim/27m_vs_30m",
    "pursuit": "pettingzoo/sisl/pursuit-v6(max_cycles=25)",
    "junction": "TrafficJunction10-v0",
    "switch": "Switch2-v0",
}
NETS = {"mlp": "mappo", "gru": "qmix", "transformer": "madt"}
LOG = Path("log")
SECONDS, MEMORY_SECONDS = 30, 6
"""After which a job is stopped."""
SEARCH_SECONDS = 30
MOST_GROWTH, MOST_MIB = 12, 4e9 / 2**20
"""A row past either is marked. The first allows for noise."""


class Task(NamedTuple):
    """What the jobs start from. Each is made when first asked for, outside any measurement."""

    name: str
    net: str = "mlp"

    @property
    def env(self):
        return ENVS[self.name]

    @property
    def run(self):
        return f"{self.name}-{self.net}"

    def policy(self):
        return marlkit.load_policy(self.run)

    def smoothed(self, **settings):
        return marlkit.SmoothedPolicy(self.policy(), seed=0, **settings)

    def data(self, episodes):
        return marlkit.load_dataset(f"{self.name}-{episodes}")


class Work(NamedTuple):
    call: Callable[[Task, int], object]
    command: str | None = None
    """With {env}, {run}, {data} and {n} to fill in."""


def play(task, steps, method, **settings):
    """That many calls of `act` or `certify_step`, in as few episodes as hold them."""
    env, memory = marlkit.make_env(task.env), None
    player = task.policy() if method == "plain" else task.smoothed(**settings)
    seen, infos = env.reset(seed=0)
    for _ in range(steps):
        if not env.agents:
            (seen, infos), memory = env.reset(), None
        if method == "certify_step":
            certificate = player.certify_step(seen, memory, infos)
            actions, memory = certificate.actions, certificate.memory
        else:
            actions, memory = player.act(seen, memory, infos)
        seen, *_, infos = env.step(actions)


def training(algorithm):
    return Work(
        lambda task, n: marlkit.train(algorithm, task.env, steps=n),
        f"train {algorithm} {{env}} --steps {{n}} --out out",
    )


def pretraining(algorithm):
    return Work(
        lambda task, n: marlkit.pretrain(algorithm, task.data(n), updates=3),
        f"pretrain {algorithm} {{data}} --updates 3 --out out",
    )


WORK = {
    "train mappo, steps": training("mappo"),
    "train qmix, steps": training("qmix"),
    "finetune, steps": Work(
        lambda task, n: marlkit.finetune(task.policy(), task.env, steps=n),
        "finetune {run} --steps {n} --out out",
    ),
    "rerun, steps": Work(
        lambda task, n: marlkit.rerun(task.run, steps=n), "rerun {run} --steps {n} --out out"
    ),
    "collect_tiers, episodes": Work(
        lambda task, n: marlkit.collect_tiers(task.env, n, steps=100, trial_episodes=n),
        "tiers {env} --episodes {n} --steps 100 --trial-episodes {n} --out out",
    ),
    "harden, updates": Work(
        lambda task, n: marlkit.harden(task.policy(), task.env, steps=0, updates=n, episodes=2),
        "harden {run} --steps 0 --updates {n} --episodes 2 --out out",
    ),
    "evaluate, episodes": Work(
        lambda task, n: marlkit.evaluate(task.policy(), task.env, n),
        "evaluate {run} --episodes {n}",
    ),
    "collect, episodes": Work(
        lambda task, n: marlkit.collect(task.policy(), task.env, n),
        "collect {run} --episodes {n} --out out",
    ),
    "check_env, episodes": Work(
        lambda task, n: marlkit.testing.check_env(task.env, n), "check {env} --episodes {n}"
    ),
    "act, steps": Work(partial(play, method="plain")),
    "smoothed act, steps": Work(partial(play, method="act")),
    "certify_step, steps": Work(partial(play, method="certify_step")),
    "certify_step, samples": Work(lambda task, n: play(task, 1, "certify_step", samples=n)),
    "certify, samples": Work(
        lambda task, n: task.smoothed(samples=n, votes=11).certify(task.env),
        "certify {run} --samples {n} --votes 11 --out out",
    ),
    "certify_return, its limit in seconds": Work(
        lambda task, n: task.smoothed().certify_return(task.env, seconds=n),
        "certify {run} --return --seconds {n} --attack-episodes 0 --out out",
    ),
    "certify_expected_return, episodes": Work(
        lambda task, n: task.smoothed(votes=1).certify_expected_return(task.env, episodes=n),
        "certify {run} --expected-return --episodes {n} --attack-episodes 0 --out out",
    ),
    "attack, episodes": Work(
        lambda task, n: marlkit.attack(task.policy(), task.env, 0.1, n, iterations=3),
        "attack {run} --radius 0.1 --episodes {n} --iterations 3 --out out",
    ),
    "load_dataset and summarise, episodes": Work(
        lambda task, n: task.data(n).summarise(), "summarise {data}"
    ),
    "filter and save, episodes": Work(
        lambda task, n: task.data(n).filter(best=0.5).save("out"),
        "filter {data} --best 0.5 --out out",
    ),
    "split and save, episodes": Work(
        lambda task, n: [part.save(f"out/{len(part)}") for part in task.data(n).split()],
        "split {data} --out out",
    ),
    "join and save, episodes": Work(
        lambda task, n: marlkit.join_datasets([task.data(n)] * 2).save("out"),
        "join {data} {data} --out out",
    ),
    "import .npz, episodes": Work(
        lambda task, n: marlkit.load_dataset(f"{task.name}-{n}.npz"), "summarise {data}.npz"
    ),
    "pretrain madt, episodes": pretraining("madt"),
    "pretrain icq, episodes": pretraining("icq"),
}

CHECKERS, BATTLE, PURSUIT, SWITCH = map(Task, ["checkers", "battle", "pursuit", "switch"])
MILLION_STEPS = 20_000
"""In episodes of Switch2."""
SIZES = {
    "learning": {
        "train mappo, steps": {CHECKERS: 4096, BATTLE: 400, PURSUIT: 100},
        "train qmix, steps": {CHECKERS: 1000, BATTLE: 200, PURSUIT: 50},
        "finetune, steps": {CHECKERS: 2048, BATTLE: 200},
        "rerun, steps": {CHECKERS: 2048},
        "collect_tiers, episodes": {CHECKERS: 100, BATTLE: 3},
        "harden, updates": {CHECKERS: 10},
    },
    "playing": {
        "evaluate, episodes": {CHECKERS: 500, BATTLE: 30, PURSUIT: 4},
        "collect, episodes": {CHECKERS: 500, BATTLE: 30, PURSUIT: 4},
        "check_env, episodes": {CHECKERS: 8, BATTLE: 1, PURSUIT: 1},
        "act, steps": {CHECKERS: 300, Task("battle", "transformer"): 50},
    },
    "smoothing": {
        "smoothed act, steps": {CHECKERS: 50, Task("battle", "gru"): 2},
        "certify_step, steps": {Task("checkers", "gru"): 5, Task("checkers", "transformer"): 1},
        "certify_step, samples": {CHECKERS: 100_000, Task("checkers", "gru"): 100_000}
        | {BATTLE: 5000, PURSUIT: 2000},
        "certify, samples": {CHECKERS: 3000, BATTLE: 100, PURSUIT: 100},
        "certify_return, its limit in seconds": {CHECKERS: 0.3, BATTLE: 0.3},
        "certify_expected_return, episodes": {CHECKERS: 300, BATTLE: 20},
        "attack, episodes": {CHECKERS: 10, BATTLE: 2, PURSUIT: 2},
    },
    "data": {
        "load_dataset and summarise, episodes": {SWITCH: MILLION_STEPS, BATTLE: 30},
        "filter and save, episodes": {SWITCH: MILLION_STEPS},
        "split and save, episodes": {SWITCH: MILLION_STEPS, BATTLE: 30},
        "join and save, episodes": {SWITCH: MILLION_STEPS},
        "import .npz, episodes": {SWITCH: MILLION_STEPS},
        "pretrain madt, episodes": {SWITCH: MILLION_STEPS, BATTLE: 30},
        "pretrain icq, episodes": {SWITCH: MILLION_STEPS},
    },
}
SWEEP = "sweep --algorithms mappo --envs Switch2-v0 --steps 1 --workers 1"
"""Its workers' time is counted, and their memory is not."""
STARTS = [
    "--help",
    "list",
    "train mappo Checkers-v0 --steps 1 --out out",
    "check --policy checkers-mlp",
    "demo --quick --out out",
    f"{SWEEP} --out one --seeds 0",
    f"{SWEEP} --out ten --seeds 0,1,2,3,4,5,6,7,8,9",
    "report one --out out",
    "report ten --out out",
]
DEFAULT_CERTIFICATES = {
    "certify": lambda task: task.smoothed().certify(task.env),
    "certify_step": lambda task: play(task, 1000, "certify_step"),
    "certify_return": lambda task: task.smoothed().certify_return(task.env),
    "certify_expected_return": lambda task: task.smoothed().certify_expected_return(task.env),
    # `marlkit certify` makes these beside a bound.
    "attack, as for a return": lambda task: marlkit.attack(task.smoothed(), task.env, 0.1, 3),
    "attack, as for a mean": lambda task: marlkit.attack(
        task.smoothed(votes=1), task.env, budget=0.1, episodes=32
    ),
}


def make(job):
    cost = forked(job, 600, LOG)
    assert not cost.fault, cost.fault


@cache
def make_policy(task):
    make(lambda: marlkit.train(NETS[task.net], task.env, net=task.net, steps=1, out=task.run))


@cache
def make_data(task, episodes):
    folder = f"{task.name}-{episodes}"
    make(lambda: marlkit.collect(task.policy(), task.env, episodes, out=folder))


@cache
def make_arrays(task, episodes):
    def write():
        data = task.data(episodes)
        names = {"observations": "features"} | {n: n for n in ("actions", "rewards", "lengths")}
        joined = {
            name: np.concatenate([getattr(shard, field) for shard in data.shards])
            for name, field in names.items()
        }
        np.savez(f"{task.name}-{episodes}.npz", **joined)

    make(write)


def measure(way, job, seconds):
    cost = way(job, seconds, LOG)
    shutil.rmtree("out", ignore_errors=True)
    return cost


def run_command(template, task, n):
    values = {"env": task.env, "run": task.run, "data": f"{task.name}-{n}", "n": n}
    if status := command_line([word.format(**values) for word in template.split()]):
        os._exit(status)


def remarks(*costs, growth=0):
    marks = [cost.fault for cost in costs]
    marks += ["GROWS FASTER"] * (growth > MOST_GROWTH)
    marks += ["OVER 4 GB" for cost in costs if cost.mib > MOST_MIB]
    return "; ".join(dict.fromkeys(filter(None, marks)))


def growth_rows(part, seconds):
    for name, sizes in SIZES[part].items():
        work = WORK[name]
        for task, n in sizes.items():
            make_policy(task)
            for size in (n, 10 * n) if part == "data" else ():
                make_data(task, size)
                if ".npz" in name:
                    make_arrays(task, size)
            ways = {"Python": work.call, "command": partial(run_command, work.command)}
            for way, job in list(ways.items())[: 1 + bool(work.command)]:
                costs = [measure(forked, partial(job, task, size), seconds) for size in (n, 10 * n)]
                growth = costs[1].cpu / costs[0].cpu
                times = [f"{cost.cpu:.2f}" for cost in costs]
                peaks = [f"{cost.mib:,.0f}" for cost in costs]
                figures = *times, f"{growth:.1f}×", f"{costs[1].clock:.1f}", *peaks
                yield name, task.run, way, f"{n:,}", *figures, remarks(*costs, growth=growth)


def start_rows(seconds):
    make_policy(CHECKERS)
    for words in STARTS:
        cost = measure(started, [sys.executable, "-m", "marlkit", *shlex.split(words)], seconds)
        yield words, f"{cost.cpu:.2f}", f"{cost.clock:.2f}", f"{cost.mib:,.0f}", remarks(cost)


def memory_rows(seconds):
    """With default settings, most of these take far longer, so a later peak would be missed."""
    for task in (Task(name, net) for name in ("battle", "junction") for net in list(NETS)[1:]):
        make_policy(task)
        for name, certify in DEFAULT_CERTIFICATES.items():
            # The search grows until its own limit on time.
            allowed = seconds + SEARCH_SECONDS * (name == "certify_return")
            cost = measure(forked, partial(certify, task), allowed)
            yield name, task.run, f"{cost.cpu:.1f}", f"{cost.mib:,.0f}", remarks(cost)


def warm_up():
    """The imports and compiled kernels that the forks inherit."""
    for name in marlkit.__all__:
        getattr(marlkit, name)
    import_module("marlkit.reports.robustness")
    check_env = import_module("marlkit.testing").check_env
    policy = marlkit.train("mappo", CHECKERS.env, steps=1)
    marlkit.SmoothedPolicy(policy, samples=10, votes=1).certify(CHECKERS.env)
    for env in ENVS.values():
        check_env(env, 1, max_steps=1)


def main(parts, seconds):
    growth = ["Work", "Task", "By", "n", "s at n", "s at 10n", "Growth", "On the clock"]
    growth += ["MiB at n", "MiB at 10n"]
    tables = {"start": (["Command", "s", "On the clock", "MiB"], start_rows, SECONDS)}
    tables |= {part: (growth, partial(growth_rows, part), SECONDS) for part in SIZES}
    tables["memory"] = (["Work", "Task", "s", "MiB"], memory_rows, MEMORY_SECONDS)
    warm_up()
    for part in parts or tables:
        headings, rows, usual = tables[part]
        table = markdown_table([*headings, "Remarks"], list(rows(seconds or usual)))
        print(f"{part}\n\n{table}\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["start", *SIZES, "memory"])
    parser.add_argument("--seconds", type=float, help="after which a job is stopped")
    given = parser.parse_args()
    # A fork can use neither its parent's threads nor its GPU.
    os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main(given.parts, given.seconds)
