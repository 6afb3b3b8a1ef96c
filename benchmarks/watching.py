"""The time and private memory of a job in a process of its own (on Linux)."""

import os
import re
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

MOST_MIB = 8192
"""A job is stopped here, before it can trouble the machine."""


class Cost(NamedTuple):
    cpu: float
    clock: float
    mib: float
    """The peak of RssAnon, which leaves out mapped files. It is read every 10 ms."""
    fault: str
    """Empty if the job ran to its end."""


def forked(job, seconds, log):
    """`job()` in a copy of this process, which pays for no import that is done already."""
    sys.stdout.flush()
    with log.open("w") as file:
        if pid := os.fork():
            return _watch(pid, seconds, log)
        status = 1
        try:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
            job()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)


def started(command, seconds, log):
    """A command from its very start."""
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        return _watch(process.pid, seconds, log)


def _watch(pid, seconds, log):
    """It is killed after `seconds` of its own CPU time, so a busy machine cuts nothing short."""
    began, peak, fault = time.perf_counter(), 0, ""
    while not (ended := os.wait4(pid, os.WNOHANG))[0]:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        peak = max(peak, int(found[1]) / 1024 if found else 0)
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        if peak > MOST_MIB or sum(map(int, ticks)) > seconds * os.sysconf("SC_CLK_TCK"):
            fault = "stopped"
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    _, status, usage = ended
    if status and not fault:
        fault = ["failed", *log.read_text().strip().splitlines()][-1]
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - began, peak, fault)
