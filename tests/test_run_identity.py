"""Resumes, reruns and sweeps identify their inputs by content, and ignore no setting."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marlkit
from helpers import Scripted, indifferent, same_weights
from marlkit import Block, Dataset, Job, MarlkitError
from marlkit.core.identity import compute_policy_checksum
from marlkit.core.options import checked
from marlkit.data.shards import merge_shards
from marlkit.envs.opening import open_env
from marlkit.experiments import recipes
from marlkit.experiments.grid import Task, training_cells
from marlkit.experiments.job import with_needs
from marlkit.experiments.job_process import Outcome
from marlkit.experiments.ledger import Ledger
from marlkit.learning.checksums import data_checksum

ENV = "Switch2-v0(max_steps=4)"
OPTIONS = {"steps": 4, "width": 4}
ENV_SOURCE = "from helpers import Scripted\ndef make():\n    return Scripted(limit={})\n"


@pytest.fixture(autouse=True)
def _work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def data():
    return marlkit.collect(indifferent(2), marlkit.Copies(Scripted, copies=2), 7, epsilon=1)


@pytest.fixture(scope="module")
def settings_text(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    marlkit.train("mappo", ENV, out=directory, **OPTIONS)
    return (directory / "settings.json").read_text()


def write_env(directory, limit):
    """Each version has its own directory, since a process imports a file only once."""
    Path(directory).mkdir()
    Path(directory, "game.py").write_text(ENV_SOURCE.format(limit))
    return str(Path(directory).absolute())


def run_in_process(*jobs):
    """Run the unfinished `jobs` as a sweep does, and return the names of the skipped ones."""
    ledger = Ledger(Path("out"), with_needs(jobs))
    finished = ledger.finished()
    for job in ledger.jobs:
        if job.name not in finished:
            ledger.note(job.name, None)
            job.function(Path("out", job.name), **job.arguments_in(Path("out")))
            ledger.note(job.name, Outcome())
    return list(finished)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=9))
def test_data_checksum_is_independent_of_sharding(data, indices):
    view = data.select(list(dict.fromkeys(indices)))
    merged = Dataset(data.spec, list(merge_shards(view.shards)))
    assert data_checksum([view]) == data_checksum([merged])


@pytest.mark.parametrize(
    "name", ["features", "masks", "states", "actions", "rewards", "endings", "won"]
)
def test_resume_rejects_change_in_any_array(data, name):
    pretrain = partial(marlkit.pretrain, "bc", updates=1, width=4, out="run", resume=True)
    pretrain(data)
    (shard,) = merge_shards(data.shards)
    array = getattr(shard, name).copy()
    if name == "rewards":
        # The episode's return stays the same.
        array[:2] += (1, -1)
    else:
        array.flat[0] = not array.flat[0]
    with pytest.raises(MarlkitError, match="other data"):
        pretrain(Dataset(data.spec, [replace(shard, **{name: array})]))


def test_resume_accepts_moved_environment_and_rejects_edited_one(monkeypatch):
    train = partial(marlkit.train, "mappo", out=Path("run").absolute(), resume=True, **OPTIONS)
    original, moved, edited = map(write_env, ("original", "moved", "edited"), (2, 2, 1))
    monkeypatch.chdir(original)
    policy = train("game.py:make")
    assert same_weights(train(f"{moved}/game.py:make"), policy)
    monkeypatch.chdir(edited)
    with pytest.raises(MarlkitError, match="another definition of the environment game"):
        train("game.py:make")
    with pytest.raises(MarlkitError, match=r"definition of game\.py:make has changed"):
        marlkit.rerun("../run", env="game.py:make")


def test_rerun_accepts_edited_environment_name(settings_text):
    Path("edited.json").write_text(settings_text.replace("max_steps=4", "max_steps=3"))
    assert marlkit.rerun("edited.json").origin.env == "Switch2-v0(max_steps=3)"


def test_sweep_accepts_moved_environment_and_rejects_edited_one():
    def create_job(directory):
        return Job("a", recipes.train, algorithm="mappo", env=f"{directory}/game.py:make", seed=0)

    original, moved = write_env("original", 2), write_env("moved", 2)
    Ledger(Path("out"), [create_job(original)]).note("a", Outcome())
    assert run_in_process(create_job(moved)) == ["a"]
    Path(original, "game.py").write_text(ENV_SOURCE.format(11))
    with pytest.raises(MarlkitError, match="environment file or scenario has changed"):
        run_in_process(create_job(original))


def test_sweep_identifies_datasets_and_upstream_policies_by_content(data):
    shutil.copytree(marlkit.collect(indifferent(5), ENV, 3, out="recorded").source.path, "data")
    shared = {"env": ENV, "seed": 0, "episodes": 1}
    first = Job("first", recipes.pretrain, algorithm="madt", data=Path("data"), updates=1, **shared)
    second = Job("second", recipes.finetune, policy=first, steps=4, **shared)
    assert run_in_process(second) == []
    evaluation = json.loads(Path("out/first/evaluation.json").read_text())
    policy = marlkit.load_policy("out/first")
    assert evaluation["policy_checksum"] == compute_policy_checksum(policy)
    with open_env(ENV) as (_, label):
        assert evaluation["env_checksum"] == label.checksum

    recorded = marlkit.load_dataset("recorded")
    writer_shards = recorded.select([0]).shards + recorded.select([1, 2]).shards
    Dataset(recorded.spec, writer_shards, recorded.env).save("data", overwrite=True)
    assert run_in_process(second) == ["first", "second"]
    shutil.copyfile("out/second/policy.safetensors", "out/first/policy.safetensors")
    with pytest.raises(MarlkitError, match="first has changed since the job first ran"):
        run_in_process(second)
    Ledger(Path("out"), [first]).note("first", Outcome())
    with pytest.raises(MarlkitError, match="first has changed since the job second ran"):
        run_in_process(second)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"copies"', '"copeis"', r"at envs\[0\]: Unknown key 'copeis'. Did you mean 'copies'"),
        ('"lr":', '"lr": 0.5, "lr":', "the key 'lr' 2 times"),
        ('"policy": null', '"policy": "start"', "'policy', which does not apply to job='train'"),
        ('"data": []', '"data": [{"path": "a"}]', "'data', which does not apply"),
        ('"data": []', '"data": [{"path": "a", "lenght": 3}]', r"data\[0\]: Unknown key 'lenght'"),
        ('"heads": 2', '"heads": 4', "'heads' applies to net='transformer'"),
    ],
)
def test_rerun_rejects_entry_that_would_be_ignored(settings_text, old, new, message):
    Path("edited.json").write_text(settings_text.replace(old, new))
    with pytest.raises(MarlkitError, match=message):
        marlkit.rerun("edited.json")


def test_deleted_entries_take_their_defaults(settings_text):
    settings = json.loads(settings_text)
    required = {key: settings[key] for key in ("format", "version", "job", "algorithm")}
    Path("edited.json").write_text(json.dumps(required | {"envs": [{"name": ENV}]}))
    expected = marlkit.train("mappo", ENV, **OPTIONS)
    assert same_weights(marlkit.rerun("edited.json", **OPTIONS), expected)


def test_text_option_that_looks_like_a_number_stays_text():
    assert checked("ray", "2024", str | None) == "2024"


def test_settings_file_may_be_utf_16(settings_text):
    Path("settings.json").write_text(settings_text, "utf-16")
    assert marlkit.rerun("settings.json").config.width == 4


@pytest.mark.parametrize(
    ("job", "algorithm", "options", "message"),
    [
        ("train", "madt", {"updates": 1}, "'updates' does not apply to train, .* Use 'steps'"),
        ("train", "vdn", {"entropy": 0}, "'entropy' does not apply to vdn, only to madt, mappo"),
        ("train", "vdn", {"data": "a"}, "'data' does not apply to train, only to pretrain"),
        ("train", "mappo", {"context": 3}, "applies to net='transformer', and not to net='mlp'"),
        ("train", "cql", {"steps": 1}, "CQL learns offline"),
        ("pretrain", "bc", {"steps": 1}, "'steps' does not apply to bc, .* Use 'updates'"),
        ("pretrain", "madt", {"clip": 1}, "does not apply to pretrain, only to train, finetune"),
        ("pretrain", "vdn", {"updates": 1}, "VDN cannot learn from a dataset"),
        ("finetune", "cql", {"steps": 1}, "CQL learns offline"),
        ("finetune", "madt", {"padding": "end"}, "not apply to finetune, only to train, pretrain"),
    ],
)
def test_inapplicable_option_names_cause(data, job, algorithm, options, message):
    if job == "finetune":
        algorithm = marlkit.pretrain(algorithm, data, updates=1, width=4)
    with pytest.raises(MarlkitError, match=message):
        getattr(marlkit, job)(algorithm, data if job == "pretrain" else Scripted, **options)


def test_sweep_varies_transformer_options_only_for_transformers():
    cells = training_cells(["mappo"], [Task(ENV)], {"net": ["mlp", "transformer"], "heads": [2, 4]})
    assert [cell.options for cell in cells] == [
        {"net": "mlp"},
        {"heads": 2, "net": "transformer"},
        {"heads": 4, "net": "transformer"},
    ]


def test_tasks_with_and_without_blocks_are_not_padded_silently(data):
    pretrain = partial(marlkit.pretrain, "bc", updates=1, width=4)
    first, second = (
        Dataset(replace(data.spec, blocks=(Block("unit", 1, fields),)), data.shards)
        for fields in (("x", "y"), ("x", "health"))
    )
    with pytest.raises(MarlkitError, match="Task 2 declares no blocks"):
        pretrain([first, data, second])
    assert pretrain([first, data, second], padding="end").spec.features == 2
    assert pretrain([first, data]).spec.features == 2
    assert pretrain([first, second]).spec.features == 3


def test_aborted_episodes_do_not_raise_mean_return():
    class Aborting(Scripted):
        def reset(self, seed=None, options=None):
            self.limit = 1 if np.random.default_rng(seed).integers(2) else None
            return super().reset(seed, options)

        def step(self, actions):
            *results, infos = super().step(actions)
            return *results, {agent: {"aborted": bool(self.limit)} for agent in infos}

    env, rows = partial(Aborting, reward=lambda *_: -1.0), []
    evaluation = marlkit.evaluate(indifferent(2), env, 12)
    assert (evaluation.mean_return, evaluation.mean_length) == (-6, 3)
    assert 1 < evaluation.episodes == len(evaluation.returns) < 12
    marlkit.train("mappo", env, steps=60, width=4, callback=lambda row, _: rows.append(row))
    assert max(rows, key=lambda row: row["steps"] > 20)["mean_return"] == -6
