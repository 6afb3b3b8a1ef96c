"""Run folders: what they hold, and that a run survives whatever stops it."""

import errno
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import marlkit
from helpers import ALGORITHMS, Scripted, indifferent, same_weights
from marlkit import MarlkitError, load_policy
from marlkit.cli.main import main
from marlkit.data.shard_file import read_shard
from marlkit_policies.mappo import MAPPO

ENV = "Switch2-v0"
QUICK = {"steps": 1200, "round_steps": 200, "net": "mlp", "width": 8}


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def at_steps(steps, act):
    return lambda metrics, policy: metrics["steps"] >= steps and act()


def fail(error):
    def raising():
        raise error

    return raising


def interrupt(folder, steps):
    stop = at_steps(steps, fail(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        marlkit.train("vdn", ENV, out=folder, callback=stop, **QUICK)


def assert_same_runs(first, second):
    assert lines(first) == lines(second)
    for name in ("policy.safetensors", "best.safetensors"):
        assert same_weights(load_policy(first / name), load_policy(second / name))
        assert load_policy(first / name).reward_scales == load_policy(second / name).reward_scales
    assert not (second / "checkpoint").exists()
    assert not list(second.glob("*.partial"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    marlkit.train("vdn", ENV, out=folder, **QUICK)
    return folder


def test_a_folder_holds_settings_metrics_and_the_best_and_latest_policies(tmp_path):
    seen = []

    def note(metrics, policy):
        seen.append((metrics, {k: v.clone() for k, v in policy.state_dict().items()}))
        assert len(lines(tmp_path)) == len(seen)

    policy = marlkit.train("mappo", "Checkers-v0", out=tmp_path, callback=note, **QUICK)
    assert same_weights(load_policy(tmp_path), policy)
    best = load_policy(tmp_path / "best.safetensors").state_dict()
    metrics, weights = max(seen, key=lambda each: each[0]["mean_return"])
    assert all(best[name].equal(weights[name]) for name in best)
    assert {**metrics, "format": "marlkit metrics", "version": 1} in lines(tmp_path)
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert (settings["job"], settings["envs"][0]["name"]) == ("train", "Checkers-v0")
    assert settings["options"]["gae_lambda"] == 0.95
    assert settings["versions"]["numpy"] == np.__version__
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["version"], record["env"], record["options"]["net"]) == (1, "Checkers-v0", "mlp")
    assert record["curve"] == [metrics for metrics, _ in seen]
    assert 1200 <= record["curve"][-1]["steps"] < 1300


@pytest.mark.parametrize("job", ["qmix", "pretrain", "finetune"])
def test_a_run_killed_twenty_times_ends_as_an_unbroken_one(job, tmp_path):
    script = Path(__file__).with_name("killed_run.py")
    done = subprocess.run([sys.executable, script, job, tmp_path, "20"], capture_output=True)
    assert done.stdout.strip() == b"20", done.stderr.decode()
    assert_same_runs(tmp_path / "unbroken", tmp_path / "killed")


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("stop", "error"),
    [
        (fail(KeyboardInterrupt()), KeyboardInterrupt),
        (terminate, SystemExit),
        (fail(MarlkitError("The worker crashed.")), MarlkitError),
    ],
)
def test_whatever_stops_a_run_saves_it_first(stop, error, unbroken, tmp_path):
    with pytest.raises(error) as caught:
        marlkit.train("vdn", ENV, out=tmp_path, callback=at_steps(700, stop), **QUICK)
    assert "--resume" in caught.value.__notes__[0]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert not same_weights(load_policy(tmp_path), load_policy(unbroken))
    seen = []
    marlkit.train(
        "vdn", ENV, out=tmp_path, resume=True, callback=lambda m, _: seen.append(m), **QUICK
    )
    assert seen[0]["steps"] >= 700
    assert_same_runs(unbroken, tmp_path)


def test_without_its_buffer_a_resumed_run_would_differ(unbroken, tmp_path, monkeypatch):
    interrupt(tmp_path, 700)
    first = read_shard(tmp_path / "checkpoint/replay-0-0.safetensors")
    monkeypatch.setattr("marlkit.learning.checkpoints.read_shard", lambda file: first)
    resumed = marlkit.train("vdn", ENV, out=tmp_path, resume=True, **QUICK)
    assert not same_weights(resumed, load_policy(unbroken))


@pytest.mark.parametrize("algorithm", ["madt", "bc", "bcq", "cql", "icq"])
def test_every_offline_learner_resumes_exactly(algorithm, tmp_path):
    def stop(metrics, policy):
        if metrics["updates"] == 14:
            raise KeyboardInterrupt

    data = marlkit.collect(indifferent(2), Scripted, 20, epsilon=1)
    run = partial(marlkit.pretrain, algorithm, data, updates=25, batch_steps=12, width=8)
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, callback=stop)
    assert same_weights(run(out=tmp_path, resume=True), run())


def test_a_run_resumes_after_its_worker_crashes(tmp_path):
    fuse = tmp_path / "fuse"

    def env():
        return Scripted(reward=lambda *_: os._exit(3) if fuse.exists() else 1.0)

    run = partial(marlkit.train, "mappo", steps=60, round_steps=1)
    with pytest.raises(MarlkitError, match="worker"):
        run(marlkit.Copies(env, workers=1), out=tmp_path / "run", callback=at_steps(20, fuse.touch))
    fuse.unlink()
    assert same_weights(run(env, out=tmp_path / "run", resume=True), run(env))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_nan_from_the_environment_leaves_the_last_checkpoint_good(algorithm, tmp_path):
    left = [40]

    def reward(*_):
        left[0] -= 1
        return np.nan if left[0] == 0 else 1.0

    options = {"steps": 60, "round_steps": 1, "seed": 1}
    with pytest.raises(MarlkitError, match="reward of agent"):
        marlkit.train(algorithm, lambda: Scripted(reward=reward), out=tmp_path, **options)
    assert all(weight.isfinite().all() for weight in load_policy(tmp_path).state_dict().values())
    resumed = marlkit.train(algorithm, Scripted, out=tmp_path, resume=True, **options)
    assert same_weights(resumed, marlkit.train(algorithm, Scripted, **options))


@pytest.mark.parametrize("syncs", [6, 7, 8, 9, 10])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_good(
    syncs, unbroken, tmp_path, monkeypatch
):
    left = [syncs]

    def fsync(file):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", fsync)
        with pytest.raises(MarlkitError, match=r"Cannot write .* No space left on device"):
            marlkit.train("vdn", ENV, out=tmp_path, checkpoint_seconds=0, **QUICK)
    assert not list(tmp_path.rglob("*.partial"))
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"steps": 12')
    marlkit.train("vdn", ENV, out=tmp_path, resume=True, **QUICK)
    assert_same_runs(unbroken, tmp_path)


def test_resuming_starts_a_missing_run_and_returns_a_finished_one(unbroken, tmp_path):
    marlkit.train("vdn", ENV, out=tmp_path / "new", resume=True, **QUICK)
    assert_same_runs(unbroken, tmp_path / "new")
    before = contents(unbroken)
    again = marlkit.train("vdn", ENV, out=unbroken, resume=True, callback=pytest.fail, **QUICK)
    assert same_weights(again, load_policy(unbroken))
    assert contents(unbroken) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "has seed=0, and not 1"),
        ({"lr": 0.5}, "has lr=0.002, and not 0.5"),
        ({"env": "Switch2-v1"}, "has env="),
        ({"env": marlkit.Copies(ENV, copies=2)}, "has copies="),
        ({"algorithm": "qmix"}, "has algorithm='vdn'"),
        ({"overwrite": True}, "one of resume and overwrite"),
        ({"out": None}, "needs the run's folder"),
    ],
)
def test_only_the_same_run_is_resumed(change, message, unbroken):
    arguments = {"algorithm": "vdn", "env": ENV, "out": unbroken, "resume": True, **QUICK}
    with pytest.raises(MarlkitError, match=message):
        marlkit.train(**arguments | change)


def test_other_data_or_other_weights_are_not_the_same_run(trained, tmp_path):
    first, second = (marlkit.collect(trained("vdn"), ENV, n) for n in (5, 6))
    marlkit.pretrain("bc", first, updates=1, out=tmp_path / "a")
    with pytest.raises(MarlkitError, match="other data"):
        marlkit.pretrain("bc", second, updates=1, out=tmp_path / "a", resume=True)
    tuned = marlkit.finetune(trained("vdn"), ENV, steps=1, out=tmp_path / "b")
    with pytest.raises(MarlkitError, match="other weights"):
        marlkit.finetune(tuned, ENV, steps=1, out=tmp_path / "b", resume=True)


def test_a_folder_is_overwritten_only_when_asked_and_not_by_a_run_that_fails_at_once(tmp_path):
    marlkit.train("vdn", Scripted, steps=9, out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(MarlkitError, match="already exists"):
        marlkit.train("vdn", Scripted, steps=10**12, out=tmp_path)
    with pytest.raises(MarlkitError, match="reward"):
        marlkit.train("vdn", Scripted(reward=lambda *_: np.nan), out=tmp_path, overwrite=True)
    assert contents(tmp_path) == before
    marlkit.train("mappo", Scripted, steps=20, out=tmp_path, overwrite=True)
    kept = {name for name, data in contents(tmp_path).items() if data == before[name]}
    assert kept == {"notes.txt", ".lock"}
    (tmp_path / "settings.json").unlink()
    with pytest.raises(MarlkitError, match="already exists"):
        marlkit.train("vdn", Scripted, steps=9, out=tmp_path, resume=True)


def test_two_processes_cannot_write_one_folder(tmp_path):
    def second_run():
        with pytest.raises(MarlkitError, match="Another run is writing"):
            marlkit.train("vdn", ENV, out=tmp_path, overwrite=True)
        command = [sys.executable, "-m", "marlkit", "train", "vdn", ENV, "--out", tmp_path]
        done = subprocess.run([*command, "--resume"], capture_output=True, text=True)
        assert (done.returncode, "Another run is writing" in done.stderr) == (2, True)
        raise marlkit.StopRun

    marlkit.train("mappo", ENV, out=tmp_path, callback=at_steps(0, second_run))
    assert load_policy(tmp_path).origin.algorithm_name == "mappo"


def test_evaluations_are_logged_and_change_nothing(unbroken, tmp_path):
    policy = marlkit.train("vdn", ENV, out=tmp_path, evaluations=3, tensorboard=True, **QUICK)
    assert same_weights(policy, load_policy(unbroken))
    greedy = [row for row in lines(tmp_path) if "greedy_return" in row]
    assert [row["steps"] // 400 for row in greedy] == [0, 1, 2, 3]
    assert greedy[-1]["greedy_return"] == marlkit.evaluate(policy, ENV).mean_return
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("greedy_return")
    assert [event.step for event in events] == [row["steps"] for row in greedy]
    assert events[-1].value == pytest.approx(greedy[-1]["greedy_return"])


def test_a_settings_file_starts_the_same_run_or_a_changed_one(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (unbroken / "settings.json").read_text()
    Path("saved.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert main(["rerun", "saved.json", "--out", "same"]) == 0
    assert_same_runs(unbroken, Path("same"))
    assert main(["rerun", str(unbroken), "--seed", "1", "--lr", ".01", "--out", "other"]) == 0
    assert same_weights(load_policy("other"), marlkit.train("vdn", ENV, seed=1, lr=0.01, **QUICK))

    data = marlkit.collect(load_policy("same"), ENV, 6, out="data")
    marlkit.finetune(marlkit.pretrain("madt", data, updates=2, out="a"), ENV, steps=1, out="b")
    for folder in "ab":
        assert same_weights(marlkit.rerun(folder), load_policy(folder))


def test_a_folder_alone_is_enough_to_resume(unbroken, tmp_path):
    interrupt(tmp_path, 500)
    assert main(["rerun", str(tmp_path), "--resume"]) == 0
    assert_same_runs(unbroken, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sead": 1}, "seed"),
        ({"seed": -1}, "seed"),
        ({"options": {"stepz": 1}}, "steps"),
        ({"options": {"width": 10**9}}, "width"),
        ({"options": {"out": "elsewhere"}}, "does not belong"),
        ({"envs": [{"name": None}]}, "not loaded from disk"),
        ({"envs": [{"name": "os:abort"}]}, "imports code"),
        ({"envs": [{"name": ENV, "copies": 10**9}]}, "copies"),
        ({"envs": []}, "at least one"),
        ({"version": 2}, "Upgrade marlkit"),
        ({"sizes": "x" * (17 << 20)}, "larger than 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_settings_file_is_refused(change, message, unbroken, tmp_path):
    settings = json.loads((unbroken / "settings.json").read_text())
    (tmp_path / "settings.json").write_text(json.dumps(settings | change))
    with pytest.raises(MarlkitError, match=message):
        marlkit.rerun(tmp_path)


def test_a_damaged_checkpoint_is_refused(tmp_path):
    interrupt(tmp_path, 500)
    for name in (
        "checkpoint/state.safetensors",
        "checkpoint/replay-0-0.safetensors",
        "metrics.jsonl",
    ):
        whole = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(whole[:40])
        with pytest.raises(MarlkitError, match=f"{name} is damaged"):
            marlkit.rerun(tmp_path, resume=True)
        (tmp_path / name).write_bytes(whole)


def test_fine_tuning_in_place_keeps_its_start_and_resumes(tmp_path):
    start = marlkit.train("vdn", ENV, out=tmp_path, **QUICK)
    stop = at_steps(500, fail(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        marlkit.finetune(start, ENV, out=tmp_path, overwrite=True, callback=stop, **QUICK)
    assert same_weights(load_policy(tmp_path), start)
    with pytest.raises(MarlkitError, match=r"unfinished\. Go on with --resume"):
        marlkit.finetune(start, ENV, out=tmp_path, **QUICK)
    resumed = marlkit.finetune(load_policy(tmp_path), ENV, out=tmp_path, resume=True, **QUICK)
    assert same_weights(resumed, marlkit.finetune(start, ENV, **QUICK))
    assert same_weights(load_policy(tmp_path / "start.safetensors"), start)
    assert same_weights(resumed, marlkit.rerun(tmp_path))


def test_a_run_whose_settings_were_edited_is_not_resumed(tmp_path):
    interrupt(tmp_path, 500)
    file = tmp_path / "settings.json"
    file.write_text(file.read_text().replace('"seed": 0', '"seed": 7'))
    with pytest.raises(MarlkitError, match="edited"):
        marlkit.rerun(tmp_path, resume=True)


def test_a_run_is_not_repeated_from_data_that_has_been_replaced(tmp_path):
    record = partial(marlkit.collect, indifferent(2), Scripted, 9, epsilon=1, out=tmp_path / "data")
    marlkit.pretrain("bc", record(), updates=1, out=tmp_path / "run")
    other = record(seed=1, overwrite=True)
    with pytest.raises(MarlkitError, match="not what its run learned from"):
        marlkit.rerun(tmp_path / "run")
    assert same_weights(
        marlkit.rerun(tmp_path / "run", data=other), marlkit.pretrain("bc", other, updates=1)
    )


def test_a_loss_that_fails_at_once_leaves_the_run_that_it_was_to_replace(tmp_path):
    class Unwritten(marlkit.Algorithm):
        Policy, Config = marlkit.NetworkPolicy, marlkit.OnPolicyConfig

    interrupt(tmp_path, 500)
    before = contents(tmp_path)
    with pytest.raises(NotImplementedError):
        marlkit.train(Unwritten, ENV, out=tmp_path, overwrite=True, **QUICK)
    assert contents(tmp_path) == before


def test_an_algorithms_extra_state_is_restored(tmp_path):
    class Fading(MAPPO):
        calls = 0

        def loss(self, batch):
            self.calls += 1
            return super().loss(batch) / self.calls

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    run = partial(marlkit.train, Fading, ENV, **QUICK)
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, callback=at_steps(500, fail(KeyboardInterrupt())))
    assert same_weights(run(out=tmp_path, resume=True), run())
