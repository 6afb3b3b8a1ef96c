"""Policies and datasets on disk."""

import errno
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import marlkit
from helpers import ALGORITHMS, NETS, indifferent, same_weights
from marlkit import MarlkitError
from marlkit.core import files
from marlkit.data import shards

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def data():
    return marlkit.collect(indifferent(5), "Switch4-v0", episodes=300, epsilon=1)


def assert_same_episodes(first, second):
    assert (first.spec, first.env) == (second.spec, second.env)
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_equal(vars(ours), vars(theirs))


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_policy_comes_back_whole(trained, tmp_path, algorithm, net):
    policy = trained(algorithm, net=net, shared=net == "gru")
    policy.save(tmp_path / "new/folder/policy")
    loaded = marlkit.load_policy(tmp_path / "new/folder/policy")
    assert same_weights(loaded, policy)
    assert (loaded.config, loaded.spec, loaded.origin) == (
        policy.config,
        policy.spec,
        policy.origin,
    )
    tuned = [marlkit.finetune(each, "Switch2-v0", steps=50) for each in (policy, loaded)]
    assert same_weights(*tuned)


def test_a_dataset_comes_back_whole_from_several_shards(data, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    data.save(tmp_path)
    loaded = marlkit.load_dataset(tmp_path)
    assert len(loaded.shards) == 2
    assert_same_episodes(loaded, data)
    assert loaded.returns.tolist() == pytest.approx([episode.rewards.sum() for episode in data])


def test_a_dataset_is_replaced_only_when_asked_even_by_itself(data, tmp_path):
    data.save(tmp_path)
    loaded = marlkit.load_dataset(tmp_path)
    with pytest.raises(MarlkitError, match="already exists"):
        loaded.save(tmp_path)
    loaded.save(tmp_path, overwrite=True)
    assert len(list(tmp_path.iterdir())) == len(["shard", "dataset.json", ".lock"])
    assert_same_episodes(marlkit.load_dataset(tmp_path), data)


@pytest.mark.parametrize("good_writes", [0, 1])
def test_a_full_disk_leaves_the_old_files_as_they_were(
    data, trained, tmp_path, monkeypatch, good_writes
):
    data.save(tmp_path)
    trained("vdn").save(tmp_path / "policy")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    room = [True] * good_writes

    def fsync(descriptor):
        if not (room and room.pop()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(MarlkitError, match="No space left"):
        data.save(tmp_path, overwrite=True)
    with pytest.raises(MarlkitError, match="No space left"):
        trained("qmix").save(tmp_path / "policy")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.booleans())
def test_any_flipped_bit_or_cut_in_a_policy_is_noticed(tmp_path_factory, place, bit, cut):
    content = bytearray((STORED / "v1/qmix.safetensors").read_bytes())
    position = int(place * len(content))
    content[position] ^= 1 << bit
    path = tmp_path_factory.mktemp("damaged") / "policy"
    path.write_bytes(content[:position] if cut else content)
    with pytest.raises(MarlkitError, match="policy"):
        marlkit.load_policy(path)


def test_other_files_are_refused(data, tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "pickle")
    data.save(tmp_path / "data")
    for path, message in [
        (tmp_path / "pickle", "not a marlkit policy"),
        (tmp_path / "nothing", "no policy at"),
        (next(tmp_path.glob("data/shard*")), "'marlkit shard' file"),
    ]:
        with pytest.raises(MarlkitError, match=message):
            marlkit.load_policy(path)


def test_a_newer_format_asks_for_an_upgrade(trained, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 2)
        trained("vdn").save(tmp_path / "policy")
    with pytest.raises(MarlkitError, match=r"format version 2.* Upgrade"):
        marlkit.load_policy(tmp_path / "policy")


def test_a_header_that_claims_a_huge_network_allocates_nothing(tmp_path):
    header, weights = files.read_tensors(STORED / "v1/vdn.safetensors", "policy", dict)
    header["options"] |= {"width": 8192, "layers": 8}
    files.write_tensors(tmp_path / "policy", "policy", header, weights)
    with pytest.raises(MarlkitError, match="weights do not match"):
        marlkit.load_policy(tmp_path / "policy")


@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [
        ("rewards", lambda values: values * np.nan, "rewards holds NaN"),
        ("features", lambda values: values[:, :2].copy(), "features is float32"),
        ("lengths", lambda values: values + 1, "lengths must"),
        ("masks", np.zeros_like, "mask forbids, in episode 0"),
    ],
)
def test_a_faulty_shard_names_its_field(data, tmp_path, field, spoil, message):
    shard = replace(data.shards[0], **{field: spoil(getattr(data.shards[0], field))})
    marlkit.Dataset(data.spec, [shard]).save(tmp_path)
    with pytest.raises(MarlkitError, match=f"shard-00000.*{message}"):
        marlkit.load_dataset(tmp_path)


def test_a_manifest_survives_an_editor_and_stays_in_its_folder(data, tmp_path):
    data.save(tmp_path)
    manifest = tmp_path / "dataset.json"
    text = manifest.read_text()
    manifest.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert len(marlkit.load_dataset(tmp_path)) == 300
    manifest.write_text(json.dumps(json.loads(text) | {"shards": ["../shard-0.safetensors"]}))
    with pytest.raises(MarlkitError, match="damaged"):
        marlkit.load_dataset(tmp_path)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_files_of_format_1_still_give_the_same_scores(algorithm):
    """Never write these files again: a change that breaks this test needs a migration."""
    dataset = marlkit.load_dataset(STORED / "v1/dataset")
    policy = marlkit.load_policy(STORED / f"v1/{algorithm}.safetensors")
    observation = marlkit.Batch.pad(list(dataset), reads_state=policy.reads_state).observation
    expected = json.loads((STORED / "v1/scores.json").read_text())[algorithm]
    scores = policy.scores(observation)[-1, -2].detach()
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-5)


def test_deep_nesting_and_a_huge_header_are_refused(tmp_path):
    (tmp_path / "dataset.json").write_text('{"a":' + "[" * 100_000)
    with pytest.raises(MarlkitError, match="is damaged"):
        marlkit.load_dataset(tmp_path)
    (tmp_path / "policy").write_bytes((45 << 20).to_bytes(8, "little") + b"{}")
    with pytest.raises(MarlkitError, match="claims over 16 MiB"):
        marlkit.load_policy(tmp_path / "policy")
