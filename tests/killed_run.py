"""Runs a job in forked children that are killed at random, and prints how often that happened.

Usage: killed_run.py JOB FOLDER KILLS. Forking spares each child the seconds that imports take.
"""

import os
import random
import signal
import sys
from pathlib import Path

import marlkit

SMALL = {"width": 16, "checkpoint_seconds": 0}


def job(name, **arguments):
    if name == "qmix":
        # The buffer overflows, so old shards are deleted as well as new ones written.
        sizes = {"steps": 4000, "round_steps": 200, "buffer_steps": 700, "batch_steps": 200}
        return marlkit.train("qmix", "Switch2-v0", replay_ratio=1.7, **sizes, **SMALL, **arguments)
    teacher = marlkit.train("mappo", "TrafficJunction4-v0", steps=1, room="Switch2-v0", **SMALL)
    data = marlkit.collect(teacher, "TrafficJunction4-v0", 12)
    if name == "pretrain":
        sizes = {"updates": 100, "batch_steps": 1, "held_out": 0.2, "noise": 0.1, "net": "mlp"}
        return marlkit.pretrain("madt", data, **sizes, **SMALL, **arguments)
    sizes = {"steps": 4000, "round_steps": 100, "epochs": 1, "evaluations": 3, "noise": 0.1}
    envs = ["TrafficJunction4-v0", "Switch2-v0"]
    return marlkit.finetune(teacher, envs, **sizes, **SMALL, **arguments)


def die_at_event(count):
    """Among the events are each line of metrics, and each stage of writing or deleting a file."""
    left = [count]

    def tick(*_):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove") and tick())
    real_fsync = os.fsync
    os.fsync = lambda file: (tick(), real_fsync(file))
    return tick


if __name__ == "__main__":
    name, folder, wanted = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    job(name, out=folder / "unbroken")
    chance, kills = random.Random(0), 0
    for _ in range(wanted):
        events = chance.randint(1, {"qmix": 26, "pretrain": 36, "finetune": 16}[name])
        if not (child := os.fork()):
            job(name, out=folder / "killed", resume=True, callback=die_at_event(events))
            os._exit(0)
        kills += os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    resumed = []
    job(name, out=folder / "killed", resume=True, callback=lambda row, _: resumed.append(row))
    whole = (folder / "unbroken/metrics.jsonl").read_text().count("\n")
    assert len(resumed) < 0.8 * whole, f"{len(resumed)} of {whole} rows were left after the kills"
    print(kills)
