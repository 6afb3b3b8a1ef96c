"""Copies of an environment in worker processes."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import marlkit
from faulty_game import Game
from helpers import indifferent, same_weights
from marlkit import Copies, MarlkitError
from processes import eventually, games_run
from recordings import whole


@pytest.fixture
def folder(tmp_path):
    """Checks at the end that no worker and no game is left."""
    (tmp_path / "lock").touch()
    yield tmp_path
    assert not multiprocessing.active_children()
    assert eventually(lambda: not games_run(tmp_path / "lock"))


def processes(folder, that):
    return {int(file.name.partition("-")[2]) for file in folder.glob(f"{that}-*")}


def evaluate(folder, fault=None, **metadata):
    env = Copies(lambda: Game(folder, fault, **metadata), copies=2, workers=2)
    return marlkit.evaluate(indifferent(2), env, episodes=2)


def test_results_depend_on_the_copies_and_not_on_the_workers(folder):
    def collect(copies, workers):
        env = Copies(lambda: Game(folder), copies=copies, workers=workers)
        data = marlkit.collect(indifferent(2), env, episodes=12, epsilon=1)
        return [whole(data, name).tolist() for name in data.shards[0].arrays]

    here = collect(5, 0)
    assert processes(folder, "stepped") == {os.getpid()}
    assert collect(5, 2) == here != collect(4, 0)
    assert len(processes(folder, "stepped")) == 3
    assert processes(folder, "closed") == processes(folder, "stepped")


def test_training_by_name_is_the_same_in_workers():
    name = "gymnasium/CartPole-v1"
    here, there = (
        marlkit.train("mappo", env, steps=300) for env in (name, Copies(name, workers=2))
    )
    assert same_weights(here, there)
    assert there.origin.env == name


@pytest.mark.parametrize(("episodes", "workers"), [(1, 1), (9, 4)])
def test_a_slow_environment_gets_up_to_four_workers(folder, episodes, workers):
    marlkit.evaluate(indifferent(2), lambda: Game(folder, slow=True), episodes)
    assert len(processes(folder, "stepped") - {os.getpid()}) == workers


def test_a_declared_state_size_spares_the_first_reset(folder):
    for metadata, started in (({"state_size": 2}, False), ({}, True)):
        with marlkit.open_env(lambda metadata=metadata: Game(folder, **metadata)):
            assert games_run(folder / "lock") == started


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("raises", ZeroDivisionError, r"step\(\) raised .* step 1, in _fail.*the game's own words"),
        ("raises a picky error", RuntimeError, "PickyError .* in _fail.*1 and 2"),
        ("gives NaN", type(None), "reward of agent 'a' at step 1"),
    ],
)
def test_an_error_arrives_with_its_cause_and_the_games_are_closed(folder, fault, kind, message):
    with pytest.raises(MarlkitError, match=message) as raised:
        evaluate(folder, fault)
    assert type(raised.value.__cause__) is kind
    assert "in _fail" in str(getattr(raised.value.__cause__, "__notes__", "")) or "NaN" in fault
    assert len(processes(folder, "closed") - {os.getpid()}) == 2


def test_a_factory_that_fails_only_in_the_worker(folder):
    parent = os.getpid()
    env = Copies(lambda: Game(folder) if os.getpid() == parent else 1 / 0, workers=1)
    with pytest.raises(ZeroDivisionError):
        marlkit.evaluate(indifferent(2), env)


def test_a_worker_that_dies_is_reported_and_its_game_is_ended(folder):
    with pytest.raises(MarlkitError, match="worker process died, with exit code -9"):
        evaluate(folder, "is killed")


def failing_in(folder, call, **plan):
    """A game whose step calls into the C library, which keeps the interpreter's lock meanwhile."""

    class Failing(Game):
        def step(self, actions):
            function, argument = call
            getattr(ctypes.PyDLL(None), function)(argument)
            return super().step(actions)

    return Copies(lambda: Failing(folder), copies=1, workers=1, **plan)


def test_a_crash_is_reported_with_its_signal_and_its_place(folder, monkeypatch):
    # In case the system leaves a core dump.
    monkeypatch.chdir(folder)
    message = r"exit code -11 \(Segmentation fault.* line \d+ in step, from "
    with pytest.raises(MarlkitError, match=message):
        marlkit.evaluate(indifferent(2), failing_in(folder, ("raise", signal.SIGSEGV)))


def test_a_hang_is_reported_with_its_place_and_a_slow_step_is_not(folder, monkeypatch):
    monkeypatch.setattr("marlkit.envs.worker.CLOSING_SECONDS", 0.5)
    pause = ("usleep", 500_000)
    assert marlkit.evaluate(indifferent(2), failing_in(folder, pause), 1).episodes == 1
    message = r"hung for 0.2 seconds, at .* line \d+ in step, from .*hang_seconds"
    with pytest.raises(MarlkitError, match=message):
        marlkit.evaluate(
            indifferent(2), failing_in(folder, ("system", b"sleep 600"), hang_seconds=0.2)
        )


def test_a_worker_that_dies_while_idle_is_reported():
    with marlkit.open_env(Copies("gymnasium/CartPole-v1", workers=1)) as (team, _):
        team.reset(np.arange(1))
        (process,) = multiprocessing.active_children()
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        with pytest.raises(MarlkitError, match="worker process died"):
            team.reset(np.arange(1))


def test_a_worker_that_will_not_close_is_killed(folder, monkeypatch):
    monkeypatch.setattr("marlkit.envs.worker.CLOSING_SECONDS", 0.1)
    assert evaluate(folder, "never closes").episodes == 2
    assert processes(folder, "closed") == {os.getpid()}


def test_warnings_reach_the_caller_and_prints_stay_off_standard_output(folder, capfd):
    with pytest.warns(FutureWarning, match="mind the gap"):
        evaluate(folder, "talks")
    out, err = capfd.readouterr()
    assert (out, "chatter" in err) == ("", True)


SCRIPT = """
import contextlib, ctypes, os, pathlib, signal, sys
import numpy as np
import marlkit.envs.worker
from faulty_game import Game

marlkit.envs.worker.CLOSING_SECONDS = float(sys.argv[2])

class Mine(Game):
    def _fail(self):
        if self.fault == "is deaf":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            (self.folder / f"deaf-{os.getpid()}").touch()
            ctypes.PyDLL(None).sleep(600)
        return super()._fail()

    def state(self):
        return [0]

# A shell's background job inherits an order to ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
print("the script ran", flush=True)
folder = pathlib.Path.cwd()
env = marlkit.Copies(lambda: Mine(folder, sys.argv[1], state_size=1), workers=2)
with contextlib.ExitStack() as stack:
    team, _ = stack.enter_context(marlkit.open_env(env))
    team.reset(np.arange(2))
    team.step(np.zeros((2, 1), int), np.arange(2))
    never_closed = stack.pop_all()
sys.stdin.read()
"""


def start_script(folder, fault, closing_seconds=15):
    (folder / "script.py").write_text(SCRIPT)
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "script.py", fault, str(closing_seconds)]
    return subprocess.Popen(command, cwd=folder, env=variables, process_group=0, **pipes)


@pytest.mark.parametrize(
    ("fault", "sent"),
    [("hangs", signal.SIGINT), ("hangs", signal.SIGKILL), ("none", signal.SIGKILL), ("none", None)],
)
def test_however_a_script_without_a_main_guard_ends_its_games_are_closed(folder, fault, sent):
    """By Ctrl-C in mid-step, by being killed, or by running out with the environment open."""
    script = start_script(folder, fault)
    assert eventually(lambda: len(processes(folder, "stepped")) == 2)
    assert games_run(folder / "lock")
    if sent:
        os.killpg(script.pid, sent)
    # The pipes close only once every process that the script started is gone.
    out, err = script.communicate(timeout=60)
    assert (out, script.returncode) == (b"the script ran\n", -(sent or 0)), err
    assert processes(folder, "closed") == processes(folder, "stepped")


def test_a_killed_script_leaves_no_worker_that_hangs_in_compiled_code(folder):
    script = start_script(folder, "is deaf", closing_seconds=0.3)
    assert eventually(lambda: len(processes(folder, "deaf")) == 2)
    assert games_run(folder / "lock")
    script.kill()
    script.communicate(timeout=60)
    assert not processes(folder, "closed")


def test_built_in_games_take_the_copies_and_need_no_workers():
    with marlkit.open_env(Copies("Switch2-v0", copies=3, workers=2)) as (team, _):
        team.reset(np.arange(3))
        assert (team.max_copies, multiprocessing.active_children()) == (3, [])


def test_bad_plans(folder):
    name, lock = "gymnasium/CartPole-v1", threading.Lock()
    for env, message in [
        (Copies(name, workers=-1), "workers=-1 is not valid"),
        (Copies(name, workers=1, hang_seconds=0), "hang_seconds=0 is not valid"),
        (Copies(name, hang_seconds=5), "add workers=1"),
        (Copies(name, copies=0), "copies=0 is not valid"),
        (Copies(name, copies=2, workers=3), "3 workers need as many copies"),
        (Copies(Game(folder), workers=1), "Pass a name or a factory"),
        (Copies(lambda: lock and Game(folder), workers=1), "cannot be sent .*lock"),
    ]:
        with pytest.raises(MarlkitError, match=message):
            marlkit.evaluate(indifferent(2), env)


def test_a_policy_leaves_the_cores_to_workers_and_gets_its_threads_back(monkeypatch):
    def scorer(features):
        threads.add(torch.get_num_threads())
        return features[:, :2]

    threads = set()
    monkeypatch.setattr("marlkit.learning.rollout.cpu_count", lambda: 3)
    torch.set_num_threads(3)
    try:
        marlkit.evaluate(scorer, Copies("gymnasium/CartPole-v1", workers=1), 1)
        assert (threads, torch.get_num_threads()) == ({2}, 3)
    finally:
        torch.set_num_threads(1)
