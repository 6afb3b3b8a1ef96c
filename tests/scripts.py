"""Runs a script as `python SCRIPT` does, in a process that has already imported torch."""

import multiprocessing
import os
import runpy
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "numba", "scipy.stats", "matplotlib.figure", "sympy"])


def run_script(script, *arguments, directory):
    """Return the script's standard output, after asserting that it exited with status 0."""
    process = CONTEXT.Process(target=_execute_script, args=(script, arguments, directory))
    process.start()
    process.join()
    assert process.exitcode == 0, (directory / ".stderr").read_text(encoding="utf-8")
    return (directory / ".stdout").read_text(encoding="utf-8")


def _execute_script(script, arguments, directory):
    os.chdir(directory)
    for descriptor, name in ((1, ".stdout"), (2, ".stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")
