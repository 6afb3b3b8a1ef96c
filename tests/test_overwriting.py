"""No failure during an overwrite destroys the previous output before the new one is complete."""

import json
import shutil
from functools import partial
from itertools import count

import pytest

import marlkit
from faults import SimulatedKill, inject_fault, read_visible_files
from helpers import Scripted, indifferent, same_weights
from marlkit import MarlkitError, load_dataset, load_policy
from marlkit.core.staging import holding
from marlkit.data.dataset import save_parts

ENV = marlkit.Copies(Scripted, copies=2)
OPTIONS = {"steps": 12, "round_steps": 6, "width": 4, "epochs": 1, "minibatches": 1}
FAULTS = [KeyboardInterrupt, OSError, SimulatedKill]
train = partial(marlkit.train, "mappo", ENV, **OPTIONS)
finetune = partial(marlkit.finetune, env=ENV, **OPTIONS)
collect = partial(marlkit.collect, indifferent(2), ENV, epsilon=1)


def interrupt_run(metrics, policy):
    if metrics["steps"] >= 12:
        raise KeyboardInterrupt


def list_features(data):
    return [episode.features.tobytes() for episode in data]


def iterate_failures(template, fault, overwrite):
    """Yield a copy of `template` after `overwrite(copy)` failed, for each of its operations."""
    for index in count():
        directory = shutil.copytree(template, template.with_name(f"copy-{index}"))
        with inject_fault(index, fault) as attempted:
            overwrite(directory)
        if len(attempted) <= index:
            assert index > 8
            return
        yield directory


def complete_commit(directory):
    with holding(directory, "test"):
        pass


def test_kill_at_any_operation_of_in_place_finetune_is_recoverable(tmp_path):
    original = train(out=tmp_path / "run")
    previous_files, expected = read_visible_files(tmp_path / "run"), finetune(original)

    def overwrite(directory):
        finetune(load_policy(directory), out=directory, overwrite=True)

    outcomes = set()
    for directory in iterate_failures(tmp_path / "run", SimulatedKill, overwrite):
        is_unchanged = read_visible_files(directory) == previous_files
        outcomes.add(is_unchanged)
        if not is_unchanged and (directory / "run.json").exists():
            assert same_weights(load_policy(directory), expected)
        if is_unchanged and not list(directory.glob(".staging-*/settings.json")):
            overwrite(directory)
        else:
            finetune(load_policy(directory), out=directory, resume=True)
        assert same_weights(load_policy(directory), expected)
        assert same_weights(load_policy(directory / "start.safetensors"), original)
        names = {path.name for path in directory.iterdir()}
        assert names == {*previous_files, "start.safetensors", ".lock"}
    assert outcomes == {True, False}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("writer", ["collect", "save"])
def test_failure_at_any_operation_leaves_a_complete_dataset(writer, fault, tmp_path):
    previous = collect(6, out=tmp_path / "data")

    def overwrite(directory):
        if writer == "collect":
            collect(4, seed=1, out=directory, overwrite=True)
        else:
            load_dataset(directory).select([1, 4]).save(directory, overwrite=True)

    expected = collect(4, seed=1) if writer == "collect" else previous.select([1, 4])
    for directory in iterate_failures(tmp_path / "data", fault, overwrite):
        assert list_features(load_dataset(directory)) in map(list_features, (previous, expected))
        expected.save(directory, overwrite=True)
        assert len(list(directory.iterdir())) == 3


@pytest.mark.parametrize("fault", FAULTS)
def test_failure_at_any_operation_of_in_place_split_loses_no_episode(fault, tmp_path):
    data = collect(6, out=tmp_path / "parts/part-1")

    def overwrite(directory):
        save_parts(load_dataset(directory / "part-1").split(0.5), directory, overwrite=True)

    for directory in iterate_failures(tmp_path / "parts", fault, overwrite):
        complete_commit(directory)
        parts = marlkit.join_datasets([load_dataset(path) for path in directory.glob("part-*")])
        assert sorted(list_features(parts)) == sorted(list_features(data))


def test_retry_preserves_previous_run_and_earlier_attempt(tmp_path):
    original = train(out=tmp_path)
    previous_files = read_visible_files(tmp_path)
    for seed in (1, 2):
        with pytest.raises(KeyboardInterrupt) as caught:
            train(seed=seed, out=tmp_path, overwrite=True, callback=interrupt_run)
        assert f".staging-run-000{seed}" in caught.value.__notes__[-1]
    assert same_weights(train(out=tmp_path, resume=True), original)
    assert read_visible_files(tmp_path) == previous_files
    rows = []
    resumed = train(seed=1, out=tmp_path, resume=True, callback=lambda row, _: rows.append(row))
    assert [row["steps"] for row in rows] == [12]
    assert same_weights(load_policy(resumed.file), train(seed=1))
    assert not list(tmp_path.glob(".staging-*"))


def test_rerun_resumes_staged_run(tmp_path):
    train(out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(seed=1, out=tmp_path, overwrite=True, callback=interrupt_run)
    marlkit.rerun(tmp_path, env=ENV, resume=True)
    assert same_weights(load_policy(tmp_path), train(seed=1))


@pytest.mark.parametrize(
    "source", ["run/best.safetensors", "run/start.safetensors", "link", "file-link"]
)
def test_in_place_finetune_keeps_start_however_it_is_addressed(source, tmp_path):
    directory, link = tmp_path / "run", tmp_path / "link"
    finetune(train(out=directory), out=directory, overwrite=True)
    link.symlink_to(directory)
    (tmp_path / "file-link").symlink_to(directory / "policy.safetensors")
    start = load_policy(tmp_path / source)
    tuned = finetune(start, seed=1, out=link, overwrite=True)
    assert same_weights(load_policy(directory / "start.safetensors"), start)
    assert same_weights(marlkit.rerun(directory.rename(tmp_path / "moved"), env=ENV), tuned)


def test_restart_without_checkpoint_preserves_trained_policy(tmp_path):
    original = train(out=tmp_path)
    (tmp_path / "run.json").unlink()
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path, resume=True, callback=interrupt_run)
    assert same_weights(load_policy(tmp_path), original)


def test_commit_rejects_locked_subdirectory(tmp_path):
    data = collect(6, out=tmp_path / "part-1")
    with holding(tmp_path / "part-1", "test"), pytest.raises(MarlkitError, match="Another command"):
        save_parts(data.split(0.5), tmp_path, overwrite=True)
    assert len(load_dataset(tmp_path / "part-1")) == 6


def test_commit_plan_with_path_outside_directory_is_rejected(tmp_path):
    data = collect(2, out=tmp_path / "data")
    (tmp_path / "notes.txt").touch()
    plan = {"renames": {}, "deletions": ["../notes.txt"], "staging_directories": []}
    header = {"format": "marlkit commit plan", "version": 1, "marker_rename": None}
    (tmp_path / "data/.commit.json").write_text(json.dumps(header | plan))
    with pytest.raises(MarlkitError, match="not a relative path"):
        data.save(tmp_path / "data", overwrite=True)
    assert (tmp_path / "notes.txt").exists()
