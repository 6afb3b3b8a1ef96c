"""`Job` and `run_jobs`, on this machine."""

import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import filelock
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marlkit import Job, MarlkitError, run_jobs
from marlkit.experiments.job import with_needs
from marlkit.experiments.job_process import Order, execute
from processes import eventually, games_run
from sweep_jobs import count_threads, fail_until_mended, give, note, read


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calls():
    return Path("calls").read_text().split()


def diamond(value=1):
    root = Job("root", note, value=value)
    sides = [Job(f"root/{name}", note, value=10, after=[root]) for name in ("left", "right")]
    return Job("top", note, after=sides)


def test_needs_run_first_and_once_and_earlier_jobs_go_before_later_ones():
    done = run_jobs([diamond(), Job("last", note), diamond()], "out", workers=1)
    assert done.results == {"root": 1, "root/left": 11, "root/right": 11, "top": 22, "last": 0}
    assert calls() == ["root", "left", "right", "top", "last"]


@given(st.lists(st.lists(st.integers(0, 99), max_size=3), max_size=12), st.randoms())
def test_any_graph_is_ordered_after_its_needs(links, random):
    jobs = [Job("0", note)]
    for needs in links:
        jobs.append(Job(str(len(jobs)), note, after=[jobs[n % len(jobs)] for n in needs]))
    random.shuffle(jobs)
    ordered = with_needs(jobs)
    assert sorted(map(id, ordered)) == sorted(map(id, jobs))
    assert all(set(job.needs) <= set(ordered[:n]) for n, job in enumerate(ordered))


def test_a_moved_sweep_does_only_what_is_new_or_deleted():
    plain = Job("plain", give, value=np.arange(2))
    first = run_jobs([diamond(), plain], "old", workers=2)
    assert first.results["plain"] == {"value": [0, 1], "odd": ["Infinity", None]}
    shutil.move("old", "new")
    shutil.rmtree("new/root/left")
    with pytest.raises(MarlkitError, match="top was made from root/left"):
        run_jobs([diamond()], "new")
    shutil.rmtree("new/top")
    second = run_jobs([diamond(), plain, Job("more", note)], "new", workers=1)
    assert (second.results, second.skipped) == (first.results | {"more": 0}, 3)
    assert calls()[4:] == ["left", "top", "more"]


def test_changed_settings_are_refused_and_so_are_results_that_rest_on_them():
    Path("input").write_text("one")
    run_jobs([diamond(), Job("reader", read, file=Path("input"))], "out", workers=1)
    with pytest.raises(MarlkitError, match="root was made with value=1, and not value=2"):
        run_jobs([Job("new", note), diamond(2)], "out")
    with pytest.raises(MarlkitError, match="by note, and not give"):
        run_jobs([Job("root", give, value=1)], "out")
    shutil.rmtree("out/root")
    with pytest.raises(MarlkitError, match="top was made with after="):
        run_jobs([diamond(2)], "out")
    moved = Path("input").rename("moved")
    assert run_jobs([Job("reader", read, file=moved)], "out").skipped == 1
    moved.write_text("two")
    with pytest.raises(MarlkitError, match="reader was made with file="):
        run_jobs([Job("reader", read, file=moved)], "out")
    assert len(calls()) == 4


@pytest.mark.parametrize(
    ("how", "words", "attempts"),
    [
        ("raises", "ZeroDivisionError: its own words", 1),
        ("returns an object", "plain values, and not a object", 1),
        ("is killed", "lost 3 times", 3),
    ],
)
def test_a_failure_stops_only_what_needs_it_and_is_tried_again_later(how, words, attempts):
    bad = Job("bad", fail_until_mended, how=how)
    jobs = [Job("child", note, after=[bad]), diamond()]
    done = run_jobs(jobs, "out", workers=2)
    assert done.results["top"] == 22
    assert list(done.failures) == ["bad", "child"]
    assert words in done.summary()
    assert done.failures["child"] == "It needs bad, which failed."
    assert calls().count("bad") == attempts
    with pytest.raises(MarlkitError, match="bad was made with how="):
        run_jobs([Job("bad", fail_until_mended, how="other")], "out")
    Path("mended").touch()
    done = run_jobs(jobs, "out")
    assert (done.results["bad"], done.failures, done.skipped) == ("fine", {}, 4)


def test_a_job_has_one_thread_whatever_its_parent_has(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    assert run_jobs([Job("a", count_threads)], "out").results == {"a": [1, 1]}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_lets_its_jobs_save_and_leaves_no_process(stop):
    program = (
        f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import marlkit, sweep_jobs;"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "marlkit.run_jobs([marlkit.Job(n, sweep_jobs.hang) for n in 'abc'], 'out', workers=2)"
    )
    # Every process that it starts inherits this pipe, which closes with the last of them.
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as sweep:
        started = eventually(lambda: len(list(Path("out").glob("*/started"))) == 2)
        sweep.send_signal(stop)
        sweep.communicate(timeout=60)
    assert started
    assert sorted(path.parent.name for path in Path("out").glob("*/saved")) == ["a", "b"]
    assert eventually(lambda: not games_run(Path("lock")))


@pytest.mark.parametrize(
    ("jobs", "words"),
    [
        *[
            (lambda name=name: [Job(name, note)], "cannot name a job")
            for name in ("", "../up", "/top", "a//b", ".jobs/a", "a\\b", 3)
        ],
        (lambda: [Job("a", lambda folder: 0)], "top level"),
        (lambda: [Job("a", partial(note, value=1))], "top level"),
        (lambda: [Job("a", Path().joinpath)], "top level"),
        (lambda: [Job("a", note, value=x) for x in (np.inf, -np.inf)], "Two different jobs"),
        (lambda: [Job("a", note, value=object())], "only plain values"),
        (lambda: [Job("a", read, file=Path("absent"))], "nothing at absent"),
        (lambda: [Job("a", note), Job("a", note, value=1)], "Two different jobs"),
        (lambda: [Job("a", note), Job("A", note)], "Two different jobs"),
        (lambda: [Job("mine", note)], "no sweep made it"),
        (lambda: [note], "is a marlkit.Job"),
    ],
)
def test_mistakes_are_refused_before_any_job(jobs, words):
    Path("out/mine").mkdir(parents=True)
    Path("out/mine/total").write_text("precious")
    with pytest.raises(MarlkitError, match=words):
        run_jobs([Job("first", note), *jobs()], "out")
    assert not Path("calls").exists()


def test_a_folder_takes_one_sweep_at_a_time():
    with filelock.FileLock("out/.lock"):
        with pytest.raises(MarlkitError, match="Another sweep"):
            run_jobs([Job("a", note)], "out")
        assert "0 of 1 jobs" in run_jobs([Job("a", note)], "out", dry_run=True).summary()


def test_a_machine_that_lacks_the_folder_says_so():
    assert "must be shared" in execute(Order(b"", Path("absent.json"), Path())).error
