"""PyMARL's HDF5 as datasets."""

import json
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marlkit
from helpers import batch_of
from marlkit import NO_ACTION, AgentSpec, Ending, MarlkitError, Part, TeamSpec, load_dataset
from marlkit.cli.main import main
from marlkit.data.battles import sides_standing
from recordings import BATTLES, LIMIT, battles, whole, write


def same(first, second):
    names = first.shards[0].arrays
    equal = all(np.array_equal(whole(first, name), whole(second, name)) for name in names)
    return equal and first.spec == second.spec


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "battles.h5", battles())


def test_the_real_recordings(smac_data):
    data = load_dataset(smac_data / "recordings/3m_medium.h5")
    assert (len(data), data.steps, round(data.mean_return, 4)) == (2000, 50_450, 14.0041)
    agents = tuple(AgentSpec(f"agent_{slot}", (Part((30,)),), 9) for slot in range(3))
    assert data.spec == TeamSpec(agents, 48, horizon=60, shared_reward=True)
    won, endings = whole(data, "won"), whole(data, "endings")
    assert (won == 1).mean() == 0.5415
    np.testing.assert_array_equal(won == 1, data.returns > 19.99)
    np.testing.assert_array_equal(endings == Ending.TRUNCATED, whole(data, "lengths") == 60)
    assert np.flatnonzero(endings == Ending.TRUNCATED_UNSEEN).tolist() == [1885]
    assert np.flatnonzero(won == -1).tolist() == [1885]


def test_who_stands_is_read_on_every_map(smac_data):
    cases = np.load(smac_data / "layout_cases.npz")
    maps = [name.removesuffix(".obs") for name in cases if name.endswith(".obs")]
    assert len(maps) == 23
    for name in maps:
        state, (_, agents, features) = cases[f"{name}.state"][0], cases[f"{name}.obs"].shape
        actions, kinds = cases[f"{name}.avail"].shape[-1], cases[f"{name}.kinds"]
        spec = TeamSpec((AgentSpec("", (Part((features,)),), actions),) * agents, len(state))
        # Each unit's block is where the formula of SMAC's own source puts it.
        shielded = np.isin(kinds, ["stalker", "zealot", "colossus"])
        plain = np.where(np.arange(len(kinds)) < agents, 4, 3) + shielded
        widths = plain + (len(state) - agents * actions - plain.sum()) // len(kinds)
        owners = np.repeat(np.arange(len(kinds)), widths)
        assert (cases[f"{name}.units"][0, :, 2] > 0).all()
        first = state.copy()
        first[(np.cumsum(widths) - widths + plain - 1)[shielded]] = 1
        # In battle k, unit k alone is left.
        last = np.tile(first, (len(kinds), 1))
        last[:, : len(owners)] *= owners == np.arange(len(kinds))[:, None]
        alone = np.eye(len(kinds), agents, dtype=bool)
        allies, enemies = sides_standing(spec, first[None], last, alone)
        np.testing.assert_array_equal(allies, alone.any(1) & (kinds != "medivac"), name)
        np.testing.assert_array_equal(enemies, ~alone.any(1) & (kinds != "medivac"), name)


def test_steps_are_kept_and_the_dead_are_absent(file):
    fields, data = battles(), load_dataset(file)
    assert (data.spec.names, data.spec.horizon) == (("agent_0", "agent_1"), LIMIT)
    for index, (episode, (length, *_)) in enumerate(zip(data, BATTLES, strict=True)):
        np.testing.assert_array_equal(episode.features, fields["obs"][index, : length + 1])
        np.testing.assert_array_equal(episode.states, fields["state"][index, : length + 1])
        np.testing.assert_array_equal(episode.rewards, fields["reward"][index, :length, 0])
        stored = fields["actions"][index, :length, :, 0]
        np.testing.assert_array_equal(episode.actions, np.where(stored, stored, NO_ACTION))
    assert data[0].masks.any(-1).tolist() == [[1, 1], [1, 1], [1, 0], [1, 0]]


def test_endings_follow_who_is_left(file):
    data = load_dataset(file)
    outcomes = list(zip(whole(data, "endings"), whole(data, "won"), strict=True))
    assert outcomes == [battle[-2:] for battle in BATTLES]
    # The step that the game never played is not learned from.
    assert batch_of([data[7], data[8]]).played.sum(1).tolist() == [2, 3]


@pytest.mark.parametrize("state", [lambda old: old[..., :9], np.ones_like])
def test_in_another_layout_nobody_wins_and_the_limit_truncates_survivors(file, state):
    data = load_dataset(write(file, battles() | {"state": state(battles()["state"])}))
    assert whole(data, "endings").tolist() == [0, 0, 0, 1, 0, 1, 1, 0, 1]
    assert set(whole(data, "won")) == {-1}


@pytest.mark.parametrize(
    "change",
    [
        lambda name, array: array.astype(">f8"),
        lambda name, array: array.astype(np.float16),
        lambda name, array: array.astype(bool) if array.max() == 1 and name != "obs" else array,
        lambda name, array: array.squeeze(),
        lambda name, array: array[..., None],
    ],
)
def test_other_types_and_trailing_axes_read_the_same(file, change):
    other = write(file.with_name("other.hdf5"), {k: change(k, v) for k, v in battles().items()})
    assert same(load_dataset(other), load_dataset(file))


def test_what_stands_in_the_padding_is_ignored(file):
    fields = {name: array.astype(float) for name, array in battles().items()}
    for name in fields.keys() - {"filled"}:
        fields[name][1, 3:] = np.nan
    assert same(load_dataset(write(file.with_name("other.h5"), fields)), load_dataset(file))


def test_parts_are_joined_in_order_though_one_is_trimmed(file, monkeypatch):
    expected, folder = load_dataset(file), file.with_name("parts")
    monkeypatch.setattr("marlkit.data.conversion.SHARD_BYTES", 5000)
    folder.mkdir()
    write(folder / "part_2.h5", {name: array[:2, :4] for name, array in battles().items()})
    write(folder / "part_10.h5", {name: array[2:] for name, array in battles().items()})
    assert len(load_dataset(folder).shards) > 2
    assert same(load_dataset(folder), expected)
    write(folder / "part_11.h5", battles() | {"obs": battles()["obs"][..., :7]})
    with pytest.raises(MarlkitError, match=r"part_11.h5 has 7 features, and .*part_2.h5 has 20"):
        load_dataset(folder)


def test_it_can_be_saved_and_learned_from(file, capsys):
    load_dataset(file).save(file.with_name("saved"))
    assert same(load_dataset(file.with_name("saved")), load_dataset(file))
    out = file.with_name("run")
    assert main(f"pretrain madt {file} --updates 2 --out {out} --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == len(BATTLES)
    assert marlkit.load_policy(out).task == load_dataset(file).spec


@pytest.mark.parametrize(
    ("field", "step", "value", "message"),
    [
        ("obs", 3, np.nan, "obs holds NaN or infinity"),
        ("state", 0, 1e300, "state holds NaN or infinity"),
        ("reward", 2, np.inf, "reward holds NaN or infinity"),
        ("avail_actions", 1, 2, "avail_actions is neither 0 nor 1"),
        *(
            ("actions", 1, bad, "actions holds one .* forbids")
            for bad in (0, 7, 8, -1, 1.5, np.nan)
        ),
        ("terminated", 1, 1, "terminated is off the last step"),
        ("terminated", 3, 1, "terminated is off the last step"),
        ("filled", 1, 0, "filled has a gap"),
    ],
)
def test_a_bad_value_is_named(file, monkeypatch, field, step, value, message):
    monkeypatch.setattr("marlkit.data.conversion.SHARD_BYTES", 5000)
    changed = battles()[field].astype(float)
    changed[7, step] = value
    with pytest.raises(MarlkitError, match=f"battles.h5: {message}, in episode 7 at step {step}"):
        load_dataset(write(file, battles() | {field: changed}))


@pytest.mark.parametrize(
    ("field", "content", "message"),
    [
        ("reward", None, "it has no field reward"),
        ("reward", np.zeros((9, 6, 2)), r"reward has shape \(9, 6, 2\)"),
        ("obs", np.zeros((0, 6, 2, 20)), r"obs has shape \(0, 6, 2, 20\)"),
        ("obs", h5py.Empty("f4"), r"obs has shape \(\)"),
        ("state", np.zeros((9, 5, 30)), "state has 5 rows, and obs has 6"),
        ("actions", np.ones((9, 6, 3)), "actions has 3 agents, and obs has 2"),
        ("filled", np.zeros((9, 6)), "filled marks no step, in episode 0"),
        ("filled", np.full((9, 6), b"1"), "filled holds .*S1"),
    ],
)
def test_a_bad_field_is_named(file, field, content, message):
    fields = {k: v for k, v in (battles() | {field: content}).items() if v is not None}
    with pytest.raises(MarlkitError, match=f"battles.h5: {message}"):
        load_dataset(write(file, fields))


@pytest.mark.parametrize("way", ["external link", "soft link", "virtual", "raw file"])
def test_nothing_outside_the_file_is_read(file, way):
    other, reward = write(file.with_name("other.h5"), battles()), battles()["reward"]
    with h5py.File(file, "a") as group:
        del group["reward"]
        if way == "virtual":
            layout = h5py.VirtualLayout(reward.shape, reward.dtype)
            layout[:] = h5py.VirtualSource(other, "reward", reward.shape)
            group.create_virtual_dataset("reward", layout)
        elif way == "raw file":
            group.create_dataset("reward", data=reward, external=file.with_name("raw"))
        else:
            group["away"] = link = h5py.ExternalLink(other, "reward")
            group["reward"] = h5py.SoftLink("/away") if way == "soft link" else link
    with pytest.raises(MarlkitError, match="reward must be an array that the file itself holds"):
        load_dataset(file)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((10**12, 6), "the limit is 8 GiB"), ((1, 10**7), "the limit is 256 MiB")],
)
def test_a_huge_size_is_refused_unread(file, sizes, message):
    with h5py.File(file, "w") as group:
        for name, array in battles().items():
            group.create_dataset(name, sizes + array.shape[2:], array.dtype, chunks=True)
    with pytest.raises(MarlkitError, match=message):
        load_dataset(file)


@given(st.floats(0, 0.999))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, share):
    file = write(tmp_path_factory.mktemp("cut") / "cut.h5", battles())
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(MarlkitError, match=r"Cannot read .*cut\.h5"):
        load_dataset(file)


def test_a_damaged_chunk_is_named(file):
    with h5py.File(write(file, battles(), compression="gzip"), "a") as group:
        group["obs"].id.write_direct_chunk((0, 0, 0, 0), b"not deflated")
    with pytest.raises(MarlkitError, match="obs is damaged, in or after episode 0"):
        load_dataset(file)


def test_without_h5py_the_error_says_how_to_install_it(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(MarlkitError, match="pip install h5py"):
        load_dataset(file)
