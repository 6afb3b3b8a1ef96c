"""Views and summaries of datasets, recording to disk, and tiers."""

import errno
import json
import multiprocessing
import os
import signal
import tracemalloc
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import marlkit
from faults import read_visible_files
from helpers import Scripted, indifferent, same_weights
from marlkit import Dataset, MarlkitError, collect, join_datasets, load_dataset
from marlkit.cli.main import main
from marlkit.data import folder, growing, shards
from marlkit.data.dataset import save_parts
from marlkit.learning import recording, stages

BATTLES = marlkit.Copies("smac-sim/3m", copies=7)


@pytest.fixture(scope="module")
def data():
    """40 episodes in 6 shards, of which every third is called a win."""
    played = collect(indifferent(9), BATTLES, episodes=40, epsilon=1)
    won = np.split((np.arange(40) % 3 == 0).astype("i1"), range(7, 40, 7))
    marked = [replace(shard, won=w) for shard, w in zip(played.shards, won, strict=True)]
    return Dataset(played.spec, marked, played.env)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capsys.readouterr())


def contents(episodes):
    return [[np.asarray(field).tobytes() for field in vars(each).values()] for each in episodes]


def files_of(path):
    return {file.name: file.read_bytes() for file in path.glob("[!.]*")}


def with_returns(returns):
    played = collect(indifferent(2), lambda: Scripted({"a": (0, 1)}), len(returns))
    (shard,) = shards.merge_shards(played.shards)
    return Dataset(played.spec, [replace(shard, rewards=np.array(returns, float))])


@given(st.lists(st.integers(-40, 39), min_size=1, max_size=50))
def test_a_view_holds_the_chosen_episodes_however_it_is_read(data, numbers):
    view = data.select(range(39, -1, -1)).select(numbers)
    expected = [data[39 - number % 40] for number in numbers]
    assert contents(view) == contents(Dataset(view.spec, view.shards)) == contents(expected)
    assert view.returns == pytest.approx([episode.rewards.sum() for episode in expected])
    assert view.won.tolist() == [(39 - number % 40) % 3 == 0 for number in numbers]
    assert view.steps == sum(len(episode.rewards) for episode in expected)


def test_filters_keep_what_they_say(data):
    low, long = np.median(data.returns), int(np.median(data.lengths))
    expected = [e for e in data if e.rewards.sum() >= low - 1e-9 and len(e.rewards) <= long]
    assert contents(data.filter(min_return=low, max_length=long)) == contents(expected)
    assert contents(data.filter(won=True)) == contents(list(data)[::3])
    assert len(data.filter(won=False)) == 26
    scored = with_returns([20 - 1e-9, 3, 19.99, 7, 0])
    assert len(scored.filter(min_return=20)) == 1
    assert scored.filter(max_return=19.99, best=0.5).returns.tolist() == [19.99, 7]


def test_a_split_is_seeded_and_joins_into_the_whole(data):
    parts = data.split([0.5, 0.3], seed=1)
    assert [len(part) for part in parts] == [20, 12, 8]
    assert contents(parts[2]) == contents(data.split([0.5, 0.3, 0.2], seed=1)[2])
    assert contents(parts[2]) != contents(data.split([0.5, 0.3], seed=2)[2])
    joined = join_datasets(parts)
    assert contents(joined) == [episode for part in parts for episode in contents(part)]
    assert (sorted(contents(joined)), joined.env) == (sorted(contents(data)), data.env)
    assert join_datasets([data, Dataset(data.spec, data.shards)]).env is None


def test_learning_from_a_view_equals_learning_from_its_copy(data, tmp_path):
    view = data.filter(best=0.3)
    view.save(tmp_path)
    both = (view, load_dataset(tmp_path))
    assert same_weights(*(marlkit.pretrain("madt", d, updates=2, batch_steps=50) for d in both))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: d.filter(min_return=99), "No episode passes.* Returns run from"),
        (lambda d: d.filter(min_return=np.nan), "min_return=nan"),
        (lambda d: d.filter(best=10), "best=10"),
        (lambda d: with_returns([1]).filter(won=True), "does not say"),
        (lambda d: d.select([40]), "has 40 episodes"),
        (lambda d: d.select([True]), "has 40 episodes"),
        (lambda d: d.select([0.5]), "list of their numbers"),
        (lambda d: d.select([]), "no episode"),
        (lambda d: d.split([0.8, 0.3]), "add up to 1.1"),
        (lambda d: d.split(1), "two parts"),
        (lambda d: d.split(0.999), "part empty"),
        (lambda d: d.summarise(0), "bins=0"),
        (lambda d: join_datasets(["folder"]), "list of datasets"),
        (lambda d: join_datasets([d, with_returns([1])]), r"number of agents \(3 and 1\)"),
        (
            lambda d: join_datasets([Dataset(d.spec, d.shards, env) for env in (None, "a", "b")]),
            r"2 and 3 .* environments \(a and b\)",
        ),
        (
            lambda d: join_datasets([d, Dataset(replace(d.spec, horizon=9), d.shards)]),
            r"time limit \(60 and 9\)",
        ),
    ],
)
def test_a_mistake_names_its_cause(data, mistake, message):
    with pytest.raises(MarlkitError, match=message):
        mistake(data)


def test_a_summary_by_hand(data):
    summary = with_returns([0, 1, 10 - 1e-12, 19, 20 + 1e-12]).summarise(bins=4)
    fields = json.loads(summary.to_json())
    assert (fields["episodes"], fields["steps"], fields["win_rate"]) == (5, 5, None)
    expected = {"mean": 10, "std": 72.4**0.5, "min": 0, "median": 10, "max": 20}
    assert fields["returns"] == pytest.approx(expected)
    assert summary.summary().splitlines()[-4:] == [
        " 0 to  5           2  " + "#" * 40,
        " 5 to 10           0",
        "10 to 15           1  " + "#" * 20,
        "15 to 20           2  " + "#" * 40,
    ]
    assert (data.summarise().wins, data.summarise().win_rate) == (14, 0.35)


@given(st.lists(st.floats(-1e15, 1e15), min_size=1, max_size=5), st.integers(2, 30))
def test_a_histogram_counts_every_episode(returns, bins):
    histogram = with_returns(returns).summarise(bins).histogram
    assert sum(each.episodes for each in histogram) == len(returns)
    assert len(histogram) <= bins + 1


def test_views_can_be_saved_over_their_source(data, tmp_path):
    source = tmp_path / "part-1"
    data.save(source)
    view = load_dataset(source).filter(won=False)
    view.save(source, overwrite=True)
    assert contents(load_dataset(source)) == contents(view) == contents(data.filter(won=False))
    assert len(files_of(source)) == 2
    parts = load_dataset(source).split([0.3, 0.3])
    for path, part in save_parts(parts, tmp_path, overwrite=True).items():
        assert contents(load_dataset(path)) == contents(part)
    with pytest.raises(MarlkitError, match="part-3 is of another split"):
        save_parts(parts[:2], tmp_path, overwrite=True)


def test_nothing_copies_a_whole_dataset(data, tmp_path, monkeypatch):
    (large,) = shards.merge_shards(data.shards * 30)
    Dataset(data.spec, [large]).save(tmp_path / "large")
    monkeypatch.setattr(shards, "SHARD_BYTES", large.bytes // 50)
    monkeypatch.setattr(shards, "PIECE_BYTES", large.bytes // 100)
    data.summarise()
    tracemalloc.start()
    try:
        loaded = load_dataset(tmp_path / "large")
        joined = join_datasets([loaded, *loaded.filter(best=0.9).split(0.5)])
        joined.summarise()
        joined.save(tmp_path / "joined")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < large.bytes / 4
    assert contents(load_dataset(tmp_path / "joined")) == contents(joined)


@pytest.mark.parametrize("final_bytes", [1, 400_000, 1 << 30])
def test_recording_to_a_folder_gives_the_same_episodes_past_the_memory_limit(
    data, tmp_path, monkeypatch, final_bytes
):
    monkeypatch.setattr(recording, "MAX_RECORDING_BYTES", data.shards[0].bytes * 2)
    monkeypatch.setattr(growing, "PIECE_BYTES", final_bytes)
    monkeypatch.setattr(growing, "MOST_SMALL_FILES", 2)
    with pytest.raises(MarlkitError, match="out="):
        collect(indifferent(9), BATTLES, 40, epsilon=1)
    recorded = collect(indifferent(9), BATTLES, 40, epsilon=1, out=tmp_path)
    assert (contents(recorded), recorded.env) == (contents(data), data.env)
    assert len(files_of(tmp_path)) == len(recorded.shards) + 1


class Staggered(Scripted):
    """Its seed decides whether an episode has 1, 2 or 3 steps."""

    def reset(self, seed=None, options=None):
        self.lifetimes = dict.fromkeys(self.possible_agents, (0, 1 + (seed or 0) % 3))
        return super().reset(seed, options)


def record_until(episodes_ended, event, **settings):
    """Records 8 episodes at a time. `event` runs once, at a step after so many have ended."""
    ended, events = [], [event]

    class Watched(Staggered):
        def step(self, actions):
            outcome = super().step(actions)
            ended.extend([] if self.agents else [self])
            return outcome

    def policy(features):
        if len(ended) >= episodes_ended and events:
            events.pop()(len(ended))
        return torch.zeros(len(features), 2)

    return collect(policy, marlkit.Copies(Watched, copies=8), 40, **settings)


def raiser(kind):
    def event(ended):
        raise kind(ended)

    return event


@pytest.mark.parametrize("kind", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("after", [1, 17])
def test_an_interrupted_recording_keeps_every_finished_episode(data, tmp_path, kind, after):
    data.save(tmp_path)
    with pytest.raises((kind, MarlkitError)) as caught:
        record_until(after, raiser(kind), out=tmp_path, overwrite=True)
    assert contents(load_dataset(tmp_path)) == contents(data)
    staging_directory = tmp_path / ".staging-dataset-0001"
    kept, whole = load_dataset(staging_directory), contents(record_until(99, None))
    assert after <= len(kept) < after + 7
    assert all(episode in whole for episode in contents(kept))
    assert f"{staging_directory} keeps {len(kept)} finished episodes" in caught.value.__notes__[0]
    assert len(files_of(staging_directory)) == 2


def test_a_killed_recording_keeps_its_finished_waves(tmp_path):
    def die(ended):
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(
        target=lambda: record_until(17, die, out=tmp_path)
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert contents(load_dataset(tmp_path)) == contents(record_until(99, None))[:16]


@pytest.mark.parametrize("good_writes", range(7))
@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_write_failure_preserves_old_dataset_and_recorded_episodes(
    data, tmp_path, monkeypatch, good_writes, fault
):
    data.select([39]).save(tmp_path)
    before, writes = files_of(tmp_path), []

    def fsync(descriptor):
        writes.append(descriptor)
        # Ctrl-C comes once, and a disk stays full.
        if len(writes) == good_writes + 1 or (fault is OSError and len(writes) > good_writes):
            raise fault(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises((KeyboardInterrupt, MarlkitError)) as caught:
        collect(indifferent(9), BATTLES, 40, epsilon=1, out=tmp_path, overwrite=True)
    assert files_of(tmp_path) == before
    staging_directory = tmp_path / ".staging-dataset-0001"
    if waves := good_writes // 2 + (fault is KeyboardInterrupt):
        kept = load_dataset(staging_directory)
        assert contents(kept) == contents(data)[: 7 * waves]
        assert len(files_of(staging_directory)) == len(kept.shards) + 1
    else:
        assert not staging_directory.exists()
        assert "unchanged" in caught.value.__notes__[0]


@pytest.mark.parametrize("episode_count", [1, 9])
def test_recording_rejects_concurrent_writer(data, tmp_path, episode_count):
    def save_concurrently(_):
        with pytest.raises(MarlkitError, match="Another command is writing"):
            data.save(tmp_path, overwrite=True)

    record_until(episode_count, save_concurrently, out=tmp_path)
    assert contents(load_dataset(tmp_path)) == contents(record_until(99, None))


def test_loading_follows_a_folder_that_changes_under_it(data, tmp_path, monkeypatch):
    data.select([0]).save(tmp_path)

    def read_too_late(*arguments):
        monkeypatch.undo()
        data.save(tmp_path, overwrite=True)
        return folder.read_shard(*arguments)

    monkeypatch.setattr(folder, "read_shard", read_too_late)
    assert len(load_dataset(tmp_path)) == 40


def paid_for_ones():
    """Returns run from 0 to 20."""
    lifetimes = {"a": (0, 10), "b": (0, 10)}
    return Scripted(lifetimes, see=lambda *_: [0, 0], reward=lambda a, s, action: float(action))


def teacher_with(chances):
    """An algorithm that after k rounds chooses action 1 with probability `chances[k]`."""

    @dataclass(frozen=True, kw_only=True)
    class OneUpdate(marlkit.OnPolicyConfig):
        steps: int = 40 * (len(chances) - 1)
        round_steps: int = 40
        epochs: int = 1
        minibatches: int = 1

    class Coin(marlkit.Policy):
        stochastic = True

        def __init__(self, spec, config=None):
            super().__init__(spec, config)
            self.unused = torch.nn.Parameter(torch.zeros(()))
            self.register_buffer("rounds", torch.tensor(0))

        def forward(self, observation, memory):
            chance = chances[min(self.rounds, len(chances) - 1)]
            logits = torch.tensor([1 - chance, chance]).clamp(1e-9).log()
            return logits.expand(observation.mask.shape), memory

    class Scheduled(marlkit.Algorithm):
        Policy, Config = Coin, OneUpdate

        def loss(self, batch):
            return self.policy.unused

        def after_update(self):
            self.policy.rounds += 1

    return Scheduled


def tiers_of(chances, episodes=60, **options):
    options |= {"algorithm": teacher_with(chances), "trial_episodes": 30}
    return marlkit.collect_tiers(paid_for_ones, episodes, **options)


def test_tiers_overwrite_is_atomic_and_archives_missed_tier(tmp_path, monkeypatch):
    previous = tiers_of([0, 0.35, 0.62, 1], 3, out=tmp_path)
    previous_files = read_visible_files(tmp_path)
    with monkeypatch.context() as patched:
        patched.setattr(Dataset, "summarise", raiser(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            tiers_of([0, 0.35, 1], 4, out=tmp_path, overwrite=True)
    assert read_visible_files(tmp_path) == previous_files

    result = tiers_of([0, 0.35, 1], 4, out=tmp_path, overwrite=True)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {".lock", "tiers.json", "teacher", "poor", "good", "medium-previous-1"}
    archived = load_dataset(tmp_path / "medium-previous-1")
    assert contents(archived) == contents(previous.datasets["medium"])
    assert "medium-previous-1" in result.summary()
    assert len(load_dataset(result.datasets["good"].source.path)) == 4


def test_tiers_neither_accept_nor_recommend_resume(tmp_path, monkeypatch):
    with pytest.raises(MarlkitError, match="'resume' does not apply to tiers"):
        tiers_of([0, 1], resume=True)
    monkeypatch.setattr(stages.Stages, "watch", lambda *_: raiser(KeyboardInterrupt)(0))
    with pytest.raises(KeyboardInterrupt) as caught:
        tiers_of([0, 1], out=tmp_path)
    assert (tmp_path / "teacher/checkpoint").exists()
    assert caught.value.__notes__ == []


def test_tiers_are_chosen_by_return_and_not_by_time(monkeypatch):
    monkeypatch.setattr(stages, "MOST_STAGES", 7)
    found = tiers_of([0, 0, 0.62, 0.35, *[1] * 9, 0.1])
    assert (found.first_return, found.best_return, found.notes) == (0, 20, ())
    means = {name: tier.mean_return for name, tier in found.tiers.items()}
    assert means == {name: each.mean_return for name, each in found.datasets.items()}
    assert means == pytest.approx({"poor": 7, "medium": 12.4, "good": 20}, abs=1)


def test_tiers_that_a_run_missed_are_named_and_not_recorded():
    found = tiers_of([0, 0.35, 1])
    assert list(found.datasets) == ["poor", "good"]
    assert "never passed through the medium tier (11.00 to 14.00)" in found.summary()
    assert json.loads(found.to_json())["tiers"]["medium"]["mean_return"] is None
    flat = tiers_of([0.5] * 5)
    assert (flat.datasets, "did not clearly improve" in flat.summary()) == ({}, True)


def test_the_tiers_command_trains_as_train_does(command):
    Path("ones.py").write_text("from test_datasets import paid_for_ones as make")
    flags = "--steps 600 --round-steps 100 --lr 0.01 --episodes 5 --trial-episodes 10"
    status, out, err = command(f"tiers ones.py:make {flags} --out tiers --json")
    assert status == 0, err
    teacher = marlkit.train("mappo", paid_for_ones, steps=600, round_steps=100, lr=0.01)
    assert same_weights(marlkit.load_policy("tiers/teacher"), teacher)
    tiers = json.loads(out)["tiers"]
    assert tiers == json.loads(Path("tiers/tiers.json").read_text())["tiers"]
    again = collect(marlkit.load_policy("tiers/good"), paid_for_ones, 5)
    assert contents(load_dataset("tiers/good")) == contents(again)
    assert tiers["good"]["mean_return"] == again.mean_return
    assert "--overwrite" in command("tiers ones.py:make --out tiers")[2]


def test_the_commands_equal_the_same_calls_from_python(data, command):
    data.save("all")
    assert command("summarise all --bins 5")[1] == data.summarise(5).summary() + "\n"
    assert json.loads(command("summarise all --json")[1]) == data.summarise().to_dict()
    command("filter all --no-won --best .5 --min-return -1 --out all --overwrite")
    command("split all --shares 0.6 --seed 3 --out parts")
    command("join parts/part-2 parts/part-1 --out joined")
    expected = join_datasets(data.filter(won=False, best=0.5).split(0.6, seed=3)[::-1])
    assert contents(load_dataset("joined")) == contents(expected)
    status, out, err = command("filter all --min-return 99 --out none")
    assert (status, out, len(err.splitlines()), Path("none").exists()) == (2, "", 1, False)


def test_the_collect_command_says_what_an_interruption_kept(command, trained, monkeypatch):
    trained("vdn", net="mlp").save("policy")

    def interrupted(self, shard, append=growing._Growth.append):
        append(self, shard)
        raise KeyboardInterrupt

    monkeypatch.setattr(growing._Growth, "append", interrupted)
    status, _, err = command("collect policy --copies 3 --out data")
    assert (status, err) == (130, "marlkit: interrupted. data keeps 3 finished episodes.\n")
    assert len(load_dataset("data")) == 3
