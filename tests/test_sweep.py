"""`sweep` and its command, on this machine and on Ray."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import chdir, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import marlkit
from helpers import same_weights
from marlkit import Job, MarlkitError, load_policy
from marlkit.cli.main import main
from marlkit.core.identity import compute_policy_checksum
from marlkit.experiments import job_process, scheduler
from marlkit.experiments.axes import folder_name
from marlkit.experiments.sweeps import Row
from marlkit.learning.checksums import read_env_label
from marlkit_policies.vdn import VDN
from processes import eventually, games_run
from sweep_cluster import cluster
from sweep_game import GRID, NAME
from sweep_jobs import note

ENV = "Switch2-v0(max_steps=5)"
SHORT = {"steps": 100, "round_steps": 50}
CHEAP = {"samples": 100, "votes": 11}
FRAGILE = [
    *f"sweep --algorithms mappo qmix --envs {NAME} --seeds 0 1 --sigma 0.1 --out grid".split(),
    *(f"--{name}={value}" for name, value in GRID.items()),
    *(f"--certify.{name}={value}" for name, value in CHEAP.items()),
]


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty folder, and jobs that run in this process, which saves a worker's imports."""

    def submit(order):
        future = Future()
        future.set_result(job_process.execute(order))
        return future

    pool = SimpleNamespace(size=1, submit=submit)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job_process, "THREAD_COUNTS", ())
    monkeypatch.setattr(scheduler, "open_pool", lambda workers, ray: nullcontext(pool))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """An undisturbed sweep with one worker."""
    with chdir(tmp_path_factory.mktemp("local")):
        done = marlkit.sweep(
            ["mappo", "qmix"],
            NAME,
            [0, 1],
            out="grid",
            sigmas=0.1,
            certify=CHEAP,
            workers=1,
            **GRID,
        )
        assert (len(done.rows), done.failures) == (8, {})
        return done, Path("grid").absolute()


def assert_equals(local, folder, printed):
    done, original = local
    assert json.loads(printed) == {"passed": True, **done.to_dict()}
    for row in done.rows[::2]:
        assert same_weights(load_policy(folder / row.job), load_policy(original / row.job))
    for file in ("metrics.jsonl", "evaluation.json", "certificates.json"):
        ours, theirs = (
            [path.read_bytes() for path in sorted(each.rglob(file))] for each in (folder, original)
        )
        assert ours == theirs
        assert len(ours) == 4


def test_a_cell_is_what_the_same_calls_give(local):
    done, folder = local
    trained, certified = done.rows[-2:]
    policy = marlkit.train("qmix", NAME, seed=1, **GRID)
    assert same_weights(load_policy(folder / trained.job), policy)
    assert not same_weights(load_policy(folder / done.rows[2].job), policy)
    stored = json.loads((folder / trained.job / "evaluation.json").read_text())
    stamp = {"format": "marlkit evaluation", "version": 1, "env": NAME, "seed": 1}
    stamp["policy_checksum"] = compute_policy_checksum(policy)
    stamp["env_checksum"] = read_env_label(NAME).checksum
    assert stored == stamp | marlkit.evaluate(policy, NAME, seed=1).to_dict()
    assert certified.job == f"{trained.job}/certified/sigma-0.1,samples=100,votes=11"
    certificate = marlkit.SmoothedPolicy(policy, 0.1, seed=1, **CHEAP).certify(NAME, 1)
    assert certified.result["radius"] == certificate.radius


def test_two_workers_of_which_one_is_killed_give_the_same(local, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("kill").touch()
    assert main([*FRAGILE, "--workers", "2", "--json"]) == 0
    assert Path("killed").exists()
    assert_equals(local, Path("grid"), capsys.readouterr().out)


def test_ray_gives_the_same_though_a_worker_is_killed_and_ctrl_c_stops_its_jobs(local, tmp_path):
    with cluster() as (address, variables):
        place = {"cwd": tmp_path, "env": variables, "stderr": subprocess.PIPE, "text": True}
        program = (
            "import signal, marlkit, sweep_jobs; from marlkit.cli.main import main;"
            "signal.signal(signal.SIGINT, signal.default_int_handler);"
            f"main({[*FRAGILE, '--ray', address, '--json']});"
            f"marlkit.run_jobs([marlkit.Job('a', sweep_jobs.hang)], 'out', ray={address!r})"
        )
        (tmp_path / "kill").touch()
        with subprocess.Popen([sys.executable, "-c", program], stdout=-1, **place) as driver:
            for _ in range(3):
                eventually(lambda: (tmp_path / "out/a/started").exists() or driver.poll())
            # The job can start before Ray's own code, which may swallow a signal, has returned.
            time.sleep(1)
            driver.send_signal(signal.SIGINT)
            try:
                printed, errors = driver.communicate(timeout=60)
            finally:
                driver.kill()
        assert (tmp_path / "out/a/saved").exists(), errors
        assert eventually(lambda: not games_run(tmp_path / "lock"))
    assert (tmp_path / "killed").exists()
    assert_equals(local, tmp_path / "grid", printed)


def test_an_address_without_a_cluster_is_refused_at_once(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        for ray, words in ((address, "refused"), ("no-port", "HOST:PORT")):
            with pytest.raises(MarlkitError, match=f"Cannot join the Ray cluster.*{words}"):
                marlkit.run_jobs([Job("a", note)], tmp_path, ray=ray)


class Mine(VDN):
    pass


def test_options_go_to_the_algorithms_that_have_them_and_a_grid_can_grow(here, capsys):
    first = marlkit.sweep(
        ["vdn", "mappo"], ENV, [0], out="g", entropy=[0, 0.1], lr=0.01, vdn={"lr": 0.02}, **SHORT
    )
    assert [(row.policy, row.options) for row in first.rows] == [
        ("vdn", SHORT | {"lr": 0.02}),
        ("mappo", SHORT | {"lr": 0.01, "entropy": 0}),
        ("mappo", SHORT | {"lr": 0.01, "entropy": 0.1}),
    ]
    for row in first.rows:
        stored = json.loads(Path("g", row.job, "run.json").read_text())["options"]
        assert stored.items() >= row.options.items()
    command = f"sweep --algorithms vdn mappo --envs {ENV} --seeds 0,1 --out g --steps 1e2"
    command += " --round-steps 50 --entropy .1,0 --lr 1e-2 --vdn.lr 0.02"
    assert main([*command.split(), "--dry-run"]) == 0
    assert "3 of 6 jobs have finished" in capsys.readouterr().out
    assert main(command.split()) == 0
    assert "6 of 6 jobs have finished in g, 3 of them earlier." in capsys.readouterr().out
    assert main([*command.split(), "--episodes", "5"]) == 2
    assert "with episodes=32, and not episodes=5" in capsys.readouterr().err


def test_a_class_is_trained_and_certified(here):
    done = marlkit.sweep(Mine, ENV, [0], out="g", sigmas=0.1, certify=CHEAP, Mine=SHORT)
    assert ([row.policy for row in done.rows], done.failures) == (["Mine"] * 2, {})


def test_the_table_gives_the_mean_and_deviation_over_seeds():
    rows = [
        Row("", "vdn", "a|b", None, {}, seed, None, {"mean_return": x})
        for seed, x in enumerate([1, 2, 6])
    ]
    line = marlkit.Sweep("g", {}, {}, 0, 3, tuple(rows)).summary().splitlines()[2]
    assert line.split() == [r"|", r"a\|b", r"|", r"vdn", r"|", r"3", r"|", r"3", r"±", r"2.6", r"|"]


def test_each_algorithm_learns_from_the_tasks_that_it_can(here, trained):
    data = marlkit.collect(trained("vdn"), ENV, 8)
    data.save("data")
    grid = {"out": "g", "data": "data", "updates": 2, "batch_steps": 20, **SHORT}
    done = marlkit.sweep(["bc", "madt", "vdn"], ENV, [1], **grid)
    cells = [("bc", "data"), ("madt", None), ("madt", "data"), ("vdn", None)]
    assert [(row.policy, row.data) for row in done.rows] == cells
    assert {row.env for row in done.rows} == {ENV}
    alone = marlkit.pretrain("bc", data, seed=1, updates=2, batch_steps=20)
    assert same_weights(load_policy(f"g/{done.rows[0].job}"), alone)
    with pytest.raises(MarlkitError, match="None of the algorithms can learn from data"):
        marlkit.sweep("vdn", ENV, out="g", data="data")
    marlkit.collect(trained("vdn"), ENV, 8, seed=1).save("data", overwrite=True)
    with pytest.raises(MarlkitError, match="was made with data="):
        marlkit.sweep(["bc", "madt", "vdn"], ENV, [1], **grid)


def test_policies_from_elsewhere_are_certified_over_seeds_and_sigmas(here, trained):
    old = Path(__file__).parent / "stored/v1/qmix.safetensors"
    assert marlkit.sweep(seeds=[0], out="o", policies=old, sigmas=0.1, certify=CHEAP).rows
    trained("vdn").save("mine.safetensors")
    certify = {
        "kind": "expected-return",
        "budgets": [0.1, 0.2],
        "episodes": 9,
        "attack_episodes": 1,
    }
    grid = {"out": "g", "policies": "mine.safetensors", "sigmas": [0.1, 1], "certify": certify}
    done = marlkit.sweep((), ENV, [3, 4], **grid)
    found = [(row.result["env_seed"], row.result["sigma"]) for row in done.rows]
    assert found == [(3, 0.1), (3, 1), (4, 0.1), (4, 1)]
    assert len(list(Path("g").glob("*/mine.safetensors/seed-*/certified/*/certificates.json"))) == 4
    assert "Bound at 0.2" in done.summary()
    trained("qmix").save("mine.safetensors")
    with pytest.raises(MarlkitError, match="was made with policy="):
        marlkit.sweep((), ENV, [3, 4], **grid)


def test_the_command_fails_if_a_job_does_and_keeps_the_rest(here, capsys):
    command = f"sweep --algorithms vdn --envs {ENV} --seeds 0 --steps 50 --round-steps 50 --out g"
    command += " --sigma 0.1 --certify return --certify.samples 10,1000 --certify.votes 11"
    assert main([*command.split(), "--certify.radii", "0.1,0.15", "--certify.horizon", "2"]) == 1
    printed = capsys.readouterr().out
    assert "2 of 3 jobs" in printed
    assert "Raise samples" in printed


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--algorithms qmx", "Did you mean 'qmix'"),
        ("--envs Checker-v0", "Did you mean 'Checkers-v0'"),
        ("--envs Switch2-v0(max_step=4)", "Did you mean 'max_steps'"),
        ("--entrop 0.1", "Did you mean 'entropy'"),
        ("--seed 1", "Did you mean 'seeds'"),
        ("--vdn.entropy 0.1", "'entropy' does not apply to vdn, only to madt, mappo"),
        ("--updates 5", "'updates' does not apply to vdn, mappo"),
        ("--heads 4", "applies to net='transformer'"),
        ("--sigma 1 --certify.radii 0.1", "Add --certify return"),
        ("--qmix.lr 0.1", "'qmix', which is not among the algorithms"),
        ("--vdn 0.1", "own options"),
        ("--vdn 0.1 --vdn.lr 1", "no flag --vdn"),
        ("--lr 0.1,-1", "lr='-1' is not valid"),
        ("--net gru,lstm", "Unknown net 'lstm'"),
        ("--algorithms madt --preset papr", "Did you mean 'paper'"),
        ("--algorithms bc", "bc has nothing to learn from"),
        ("--data absent", "absent"),
        ("--policies absent --sigma 1", "no policy at absent"),
        ("--seeds -1", "seed='-1' is not valid"),
        ("--sigma 0", "sigma='0' is not valid"),
        ("--workers 0", "workers='0' is not valid"),
        ("--progress", "not an option"),
        ("--certify return", "at least one σ"),
        ("--sigma 1 --certify retrn", "Did you mean 'return'"),
        ("--sigma 1 --certify.sample 9", "Did you mean 'samples'"),
        ("--sigma 1 --certify.method crop", "Unknown method 'crop'"),
        ("--sigma 1 --certify return --certify.method paper --certify.radii 1", "takes no radii"),
    ],
)
def test_mistakes_are_refused_before_any_job(here, capsys, flags, words):
    assert main(f"sweep --algorithms vdn mappo --envs Switch2-v0 --out g {flags}".split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not Path("g").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seeds": 3}, "lists the seeds"),
        ({"seeds": range(10**12)}, "up to 100,000 jobs"),
        ({"steps": range(1, 1000), "width": range(1, 1000)}, "up to 100,000 jobs"),
        ({"lr": []}, "no values"),
        ({"envs": dict}, "by name"),
        ({"data": object()}, "by their paths"),
        ({"algorithms": []}, "needs algorithms"),
    ],
)
def test_mistakes_in_python(here, changes, words):
    with pytest.raises(MarlkitError, match=words):
        marlkit.sweep(**{"algorithms": "vdn", "envs": ENV, "out": "g"} | changes)


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_text_gives_a_folder_of_its_own(text, other):
    assert Job(folder_name(text), note).name.count("/") == 0
    if text.replace("/", "-") != other.replace("/", "-"):
        assert folder_name(text) != folder_name(other)


def test_a_sweep_goes_on_with_another_device(here):
    first = marlkit.sweep("vdn", ENV, [0], out="grid", **SHORT)
    second = marlkit.sweep("vdn", ENV, [0], out="grid", device="auto", **SHORT)
    assert (second.results, second.skipped) == (first.results, 1)


def test_two_algorithms_of_one_name_are_refused(here):
    with pytest.raises(MarlkitError, match="Two different algorithms"):
        marlkit.sweep([type("Mine", (VDN,), {}) for _ in range(2)], ENV, [0], out="grid")
