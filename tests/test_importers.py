"""OG-MARL's Vaults, MADT's files and plain arrays as datasets."""

import json
import shutil
import sys
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tensorstore as ts
import torch

from helpers import batch_of
from marlkit import NO_ACTION, Ending, MarlkitError, load_dataset
from marlkit.cli.main import main
from recordings import LFS_POINTER, LIMIT, battles, whole, write

OVER, CUT, UNSEEN = Ending
EPISODES = [0, 1, 5, 2]
LENGTHS = np.array([3, 2, LIMIT, 4])
PLAYED = np.arange(LIMIT + 1) < LENGTHS[:, None]
LASTS = LENGTHS.cumsum() - 1
SEEN = ("observations", "masks", "states")
FORMATS = ["vault", "madt", "npz"]


def padded():
    """Four battles with their final observations. The third is a time-out, stored as done."""
    names = {"obs": "observations", "avail_actions": "masks", "state": "states"}
    names |= {"actions": "actions", "reward": "rewards", "terminated": "dones"}
    return {ours: battles()[theirs][EPISODES].squeeze() for theirs, ours in names.items()}


def steps(**changes):
    fields = {name: array[PLAYED] for name, array in padded().items()} | changes
    return {name: array for name, array in fields.items() if array is not None}


def marking(*episodes):
    return np.isin(np.arange(LENGTHS.sum()), LASTS[list(episodes)])


def for_each_agent(array):
    return np.stack([array, array], 1) if array.size == len(array) else array


def write_npz(folder, fields):
    np.savez_compressed(folder / "log.npz", **fields)
    return folder / "log.npz"


def store_in(folder):
    return {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}


def write_vault(folder, fields, *, index=None, spell="{}.".format, store=()):
    """Through memory, so that a test is free to choose what the store calls its files."""
    names = {"masks": "infos.legals", "states": "infos.state", "dones": "terminals"}
    context, vault = ts.Context(), folder / "3m.vlt" / "Good"
    kvstore = {"driver": "ocdbt", "base": "memory://", **dict(store)}

    def create(path, dtype, shape, chunks):
        metadata = {"dtype": dtype.str, "shape": shape, "chunks": chunks}
        spec = {"driver": "zarr", "kvstore": kvstore | {"path": path}, "metadata": metadata}
        return ts.open(spec, create=True, context=context).result()

    for name, array in fields.items():
        array = for_each_agent(array) if name in ("rewards", "dones", "truncations") else array
        path, row = spell(names.get(name, name)), array.shape[1:]
        made = create(path, array.dtype, [1, 10**13, *row], [1, 8, *row])
        made[0, : len(array)] = array.astype(array.dtype.newbyteorder("="))
    create("vault_index", np.dtype("i8"), [1], [1])[0] = index or LENGTHS.sum()
    memory = ts.KvStore.open("memory://", context=context).result()
    vault.mkdir(parents=True)
    for key in memory.list().result():
        (vault / key.decode()).parent.mkdir(exist_ok=True)
        (vault / key.decode()).write_bytes(memory[key])
    return vault


def madt_episodes(fields):
    """With numpy's booleans for done, as MADT's own buffer keeps them."""
    masks = steps()["masks"]
    done = np.roll(masks[..., 0] == 1, -1, axis=0) | marking(0, 1, 2, 3)[:, None]
    states = np.stack([fields["states"]] * 2, 1)
    states[masks[..., 0] == 1] = 0
    rewards = for_each_agent(fields["rewards"])

    def step(row, slot):
        seen = states[row, slot].tolist(), fields["observations"][row, slot].tolist()
        told = [fields["actions"][row, slot].tolist()], [rewards[row, slot].tolist()]
        return [*seen, *told, done[row, slot], fields["masks"][row, slot].tolist()]

    episodes = np.split(np.arange(LENGTHS.sum()), LASTS[:-1] + 1)
    return [[[step(row, slot) for row in rows] for slot in range(2)] for rows in episodes]


def save_madt(folder, episodes, **options):
    (quality := folder / "3m" / "good").mkdir(parents=True)
    for index, episode in enumerate(episodes):
        torch.save(episode, quality / str(5 * index), **options)
    return quality


def written(kind, folder, fields):
    if kind == "madt":
        return save_madt(folder, madt_episodes(fields))
    return {"vault": write_vault, "npz": write_npz}[kind](folder, fields)


def assert_same_steps(episodes, expected, finals=False):
    rows = slice(None if finals else -1)
    for ours, theirs in zip(episodes, expected, strict=True):
        for name in ("features", "masks", "states"):
            np.testing.assert_array_equal(getattr(ours, name)[rows], getattr(theirs, name)[rows])
        np.testing.assert_array_equal(ours.actions, theirs.actions)
        np.testing.assert_array_equal(ours.rewards, theirs.rewards)


def endings(path, **options):
    return whole(load_dataset(path, **options), "endings").tolist()


def refusal(path, **options):
    with pytest.raises(MarlkitError) as caught:
        load_dataset(path, **options)
    assert "\n" not in str(caught.value)
    assert str(path) in str(caught.value)
    return str(caught.value)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    fields = {name: array[EPISODES] for name, array in battles().items()}
    return load_dataset(write(tmp_path_factory.mktemp("hdf5") / "battles.h5", fields))


@pytest.fixture(autouse=True)
def several_shards(monkeypatch):
    monkeypatch.setattr("marlkit.data.conversion.SHARD_BYTES", 2500)


def test_the_real_vault_agrees_with_the_hdf5_that_it_came_from(smac_data, monkeypatch):
    monkeypatch.setattr("marlkit.data.conversion.SHARD_BYTES", 1 << 26)
    data = load_dataset(smac_data / "recordings/3m.vlt/Medium")
    assert (len(data), data.steps, round(data.mean_return, 4)) == (50, 1227, 14.9195)
    source = load_dataset(smac_data / "recordings/3m_medium.h5")
    assert_same_steps(data, [source[index] for index in range(50)])
    known = whole(source, "endings")[:50]
    np.testing.assert_array_equal(whole(data, "endings"), np.where(known == CUT, UNSEEN, known))
    assert load_dataset(smac_data / "recordings/3m.vlt", episode_length=60).spec == source.spec


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "change",
    [lambda x: x, lambda x: x.astype(">f8"), lambda x: x.astype("f2")[..., None]],
    ids=["as is", "another type", "a trailing axis"],
)
def test_every_format_reads_as_hdf5_does(tmp_path, expected, kind, change):
    path = written(kind, tmp_path, {name: change(array) for name, array in steps().items()})
    data = load_dataset(path, episode_length=LIMIT)
    assert_same_steps(data, expected)
    assert data.spec == expected.spec
    data.save(tmp_path / "saved")
    assert_same_steps(load_dataset(tmp_path / "saved"), data, finals=True)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_time_out_stored_as_the_end_bootstraps_from_a_real_observation(tmp_path, expected, kind):
    path = written(kind, tmp_path, steps())
    assert endings(path) == [OVER, OVER, UNSEEN, OVER]
    data = load_dataset(path)
    batch = batch_of([data[2]])
    assert (batch.played.sum(), batch.terminal.sum()) == (LIMIT - 1, 0)
    np.testing.assert_array_equal(batch.states[0, LIMIT - 1], expected[2].states[LIMIT - 1])
    np.testing.assert_array_equal(data.returns, expected.returns)
    assert endings(path, episode_length=LIMIT + 1) == [OVER] * 4
    assert "episode 2 has 5 steps, and episode_length is 4" in refusal(path, episode_length=4)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("field", "value", "names", "fault"),
    [
        ("observations", np.nan, ["observations", "obs"], "holds NaN"),
        ("states", np.inf, ["infos.state", "state", "states"], "holds NaN"),
        ("rewards", np.nan, ["rewards", "reward"], "holds NaN"),
        ("masks", 2, ["infos.legals", "available", "masks"], "is neither 0 nor 1"),
        ("actions", 7, ["actions", "action"], "holds one that"),
        ("actions", 1.5, ["actions", "action"], "holds one that"),
    ],
)
def test_a_bad_value_is_named(tmp_path, kind, field, value, names, fault):
    changed = steps()[field].astype(float)
    changed[LASTS[2] + 2] = value
    message = refusal(written(kind, tmp_path, steps(**{field: changed})))
    assert any(f": {name} {fault}" in message for name in names)
    assert message.endswith("in episode 3 at step 1.")


@pytest.mark.parametrize("kind", ["vault", "npz"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "it has no field rewards"),
        ({"actions": np.ones((14, 3))}, " agents, and "),
        ({"rewards": np.ones((14, 2, 2))}, "rewards has shape (14, 2, 2)"),
        ({"observations": np.ones((14, 2, 20), complex)}, "observations holds complex128"),
        ({"dones": marking(0, 1, 2, 3) * 2}, "is neither 0 nor 1, in episode 0 at step 2"),
        ({"masks": None, "actions": np.full((14, 2), 10**9)}, "from -1 to 99,999, in episode 0"),
    ],
)
def test_a_bad_field_is_named(tmp_path, kind, changes, message):
    assert message in refusal(written(kind, tmp_path, steps(**changes)))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_cut_short_is_refused_or_was_not_needed(tmp_path, expected, kind):
    path, refused = written(kind, tmp_path, steps()), []
    for file in [path] if path.is_file() else sorted(filter(type(path).is_file, path.rglob("*"))):
        content = file.read_bytes()
        for size in (0, len(content) // 2):
            file.write_bytes(content[:size])
            try:
                assert_same_steps(load_dataset(path), expected)
            except MarlkitError as error:
                refused.append(str(error))
        file.write_bytes(content)
    assert len(refused) >= 2
    assert all(str(path) in message and "\n" not in message for message in refused)


@pytest.mark.parametrize("kind", FORMATS)
def test_the_limit_on_size_holds(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("marlkit.data.fields.MAX_BYTES", 3000)
    assert "Load it in smaller parts" in refusal(written(kind, tmp_path, steps()))


@pytest.mark.parametrize("kind", ["vault", "madt"])
def test_a_lone_quality_needs_no_name(tmp_path, expected, kind):
    path = written(kind, tmp_path, steps())
    assert_same_steps(load_dataset(path.parent), expected)
    shutil.copytree(path, path.with_name("worse"))
    assert f"several datasets: {path.name}, worse" in refusal(path.parent)


def test_a_vault_that_marks_truncations_is_believed(tmp_path):
    fields = steps(dones=marking(0, 2, 3), truncations=marking(1))
    assert endings(write_vault(tmp_path, fields)) == [OVER, UNSEEN, OVER, OVER]


def test_a_vault_ends_at_its_index_and_may_spell_names_as_jax_does(tmp_path):
    def spell(name):
        return "".join(f"['{key}']" for key in name.split("."))

    data = load_dataset(write_vault(tmp_path, steps(), index=12, spell=spell))
    assert (whole(data, "lengths")[-1], data[-1].ending, data.spec.state_size) == (2, UNSEEN, 30)


@pytest.mark.parametrize(
    ("index", "message"), [(10**12, "limit is 8 GiB"), (17, "is damaged"), (-1, "above 0")]
)
def test_a_vaults_index_is_not_trusted(tmp_path, index, message):
    assert message in refusal(write_vault(tmp_path, steps(), index=index))


def test_a_vaults_huge_chunk_is_refused_unread(tmp_path):
    vault = write_vault(tmp_path, steps())
    store, key = ts.KvStore.open(store_in(vault)).result(), "actions./.zarray"
    store[key] = json.dumps(json.loads(store[key]) | {"chunks": [1, 10**10, 2]})
    assert "a chunk of actions unpacks to" in refusal(vault)


def test_nothing_outside_a_vault_is_read(tmp_path, expected):
    climbing = write_vault(tmp_path / "climbing", steps(), store={"value_data_prefix": "../out/"})
    assert list((climbing.parent / "out").iterdir())
    assert "is damaged" in refusal(climbing)
    vault = write_vault(tmp_path, steps())
    (vault / "metadata.json").write_text(json.dumps({"kvstore": store_in(climbing)}))
    assert_same_steps(load_dataset(vault), expected)
    (vault / "d").symlink_to((vault / "d").rename(tmp_path / "elsewhere"))
    assert "d must be a plain file, and not a link" in refusal(vault)


def test_without_tensorstore_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    vault = write_vault(tmp_path, steps())
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert "pip install tensorstore" in refusal(vault)


@pytest.mark.parametrize("change", [np.array, torch.tensor, lambda x: np.array(x).tolist()])
def test_madts_entries_may_be_arrays_and_the_dead_may_stop(tmp_path, expected, change):
    episodes = madt_episodes(steps())
    for agents in episodes:
        for trajectory in agents:
            del trajectory[[step[4] for step in trajectory].index(True) + 1 :]
            trajectory[:] = [[*map(change, step), [0.5]] for step in trajectory]
    assert len(episodes[0][1]) < len(episodes[0][0])
    assert_same_steps(load_dataset(save_madt(tmp_path, episodes)), expected)


def test_madts_files_from_old_torch_and_numpy_are_read(tmp_path, expected):
    folder = save_madt(tmp_path, madt_episodes(steps()), _use_new_zipfile_serialization=False)
    for file in folder.iterdir():
        assert b"numpy._core" in file.read_bytes()
        file.write_bytes(file.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert_same_steps(load_dataset(folder), expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda agents: agents.append(3), "episode 2 should be a list of agents"),
        (lambda agents: agents[1][2].pop(), "agent 1 has no available, in episode 2 at step 2"),
        (lambda agents: agents[1][2][1].pop(), "obs of agent 1 should be numbers of shape (20,)"),
        (lambda agents: agents[0].pop(), "done is not set where an agent's steps stop"),
        (lambda agents: agents.append(agents[0]), "10 has 3 agents, and"),
        (lambda agents: agents[0][0].insert(0, [[[0] * 1000] * 1000] * 1000), "limit is 256 MiB"),
        (lambda agents: agents[0][0].insert(0, np.array([None])), "damaged"),
    ],
)
def test_a_bad_madt_episode_is_named(tmp_path, spoil, message):
    episodes = madt_episodes(steps())
    spoil(episodes[2])
    assert message in refusal(save_madt(tmp_path, episodes))


def test_no_file_runs_code(tmp_path):
    class Copier:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    assert "only its own code can load" in refusal(save_madt(tmp_path, [[[[Copier()]]]]))
    objects = steps(rewards=np.full(14, Copier()))
    assert "rewards holds object" in refusal(write_npz(tmp_path, objects))
    assert not (tmp_path / "ran").exists()


def plain_layouts():
    full = padded()
    per_step = {name: array[:, :-1] for name, array in full.items()}
    finals = {f"final_{name}": full[name][np.arange(4), LENGTHS] for name in SEEN}
    rows = np.arange(LIMIT + 1) <= LENGTHS[:, None]
    littered = np.where(PLAYED, full["rewards"], np.nan)[:, :-1]
    return {
        "padded, a row more": per_step | {name: full[name] for name in SEEN},
        "padded, finals apart": per_step | finals | {"lengths": LENGTHS, "rewards": littered},
        "end to end, a row more": steps(**{name: full[name][rows] for name in SEEN}),
        "end to end, finals apart": steps(lengths=LENGTHS, **finals),
        "next rows": steps(**{f"next_{n}": full[n][:, 1:][PLAYED[:, :-1]] for n in SEEN}),
    }


@pytest.mark.parametrize("layout", plain_layouts())
def test_plain_layouts_keep_their_final_rows(tmp_path, expected, layout):
    file = write_npz(tmp_path, plain_layouts()[layout])
    assert_same_steps(load_dataset(file), expected, finals=True)
    assert endings(file) == [OVER, OVER, CUT, OVER]


def test_a_final_observation_without_its_state_is_not_bootstrapped_from(tmp_path):
    fields = plain_layouts()["end to end, finals apart"]
    del fields["final_states"]
    assert endings(write_npz(tmp_path, fields)) == [OVER, OVER, UNSEEN, OVER]
    fields["final_observations"][2] = np.nan
    message = refusal(write_npz(tmp_path, fields))
    assert "final_observations holds NaN or infinity, in episode 2" in message


def test_unmarked_time_outs_come_at_the_limit(tmp_path):
    file = write_npz(tmp_path, steps(dones=None, terminated=marking(0, 1, 3)))
    data = load_dataset(file, episode_length=LIMIT)
    np.testing.assert_array_equal(whole(data, "lengths"), LENGTHS)
    assert whole(data, "endings").tolist() == [OVER, OVER, UNSEEN, OVER]


def test_the_least_that_plain_arrays_need(tmp_path, capsys):
    observations, actions = np.arange(48).reshape(12, 2, 2), np.tile([0, 2], (12, 1))
    actions[3, 1] = NO_ACTION
    file = write_npz(tmp_path, {"obs": observations, "actions": actions, "rewards": np.ones(12)})
    data = load_dataset(file, episode_length=4)
    assert (len(data), data.spec.actions, data.spec.horizon, data[0].ending) == (3, 3, 4, UNSEEN)
    np.testing.assert_array_equal(data[1].states[:-1], observations[4:8].reshape(4, 4))
    assert data[0].masks[2:4].sum(-1).tolist() == [[3, 3], [3, 0]]
    assert "give episode_length (--episode-length)" in refusal(file)
    assert "12 steps do not divide into episodes of 5" in refusal(file, episode_length=5)
    with pytest.raises(MarlkitError, match="episode_length"):
        load_dataset(file, episode_length=0)
    command = f"pretrain madt {file} --episode-length 4 --updates 1 --out {tmp_path}/run --json"
    assert main(command.split()) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 3


@pytest.mark.parametrize("row", [(1, 3), (3, 1)], ids=["one agent", "one feature"])
@pytest.mark.parametrize("leading", [(2, 4), (8,)], ids=["padded", "end to end"])
def test_an_axis_of_size_one_does_not_hide_the_layout(tmp_path, leading, row):
    shapes = {"observations": leading + row, "actions": leading + row[:1], "rewards": leading}
    file = write_npz(tmp_path, {name: np.ones(shape) for name, shape in shapes.items()})
    data = load_dataset(file, episode_length=4)
    assert (len(data), data.spec.size, data.spec.features) == (2, *row)


def test_action_zero_means_dead_only_where_the_living_never_have_it(tmp_path):
    masks = steps()["masks"]
    masks[0, 0, 0] = 1
    assert whole(load_dataset(write_npz(tmp_path, steps(masks=masks))), "actions").min() == 0


def test_agents_rewards_are_added_unless_the_living_are_told_the_same(tmp_path, expected):
    told = steps()["rewards"][:, None] * (steps()["actions"] > 0)
    shared = load_dataset(write_npz(tmp_path, steps(rewards=told)))
    assert (shared.spec.shared_reward, shared.mean_return) == (True, expected.mean_return)
    told[0, 0] += 1
    own = load_dataset(write_npz(tmp_path, steps(rewards=told)))
    assert (own.spec.shared_reward, own.returns.sum()) == (False, told.sum())


def test_reward_that_would_not_be_learned_from_is_warned_of(tmp_path):
    fields = steps(dones=None, lengths=LENGTHS, rewards=marking(0, 3))
    file = write_npz(tmp_path, fields)
    assert "100% of the reward is on the last steps" in refusal(file)
    with pytest.warns(UserWarning, match="100% of the reward"):
        assert load_dataset(file, episode_length=LIMIT).mean_return == 0.5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.ones(1)}, "both observations and obs"),
        ({"lengths": [3, 0, 7, 4]}, "lengths is not a whole number from 1 to 14, in episode 1"),
        ({"lengths": [3, 2]}, "lengths adds up to 5, and there are 14 steps"),
        ({"lengths": [5, 5, 4]}, "dones is off the last step, in episode 0 at step 2"),
        ({"states": np.ones((15, 30))}, "states has 15 steps, and actions has 14"),
        ({"final_states": np.ones((3, 30))}, "final_states has 3 episodes, not 4"),
    ],
)
def test_plain_arrays_that_disagree_are_refused(tmp_path, changes, message):
    assert message in refusal(write_npz(tmp_path, steps(**changes)))


def test_a_huge_plain_array_is_refused_unread(tmp_path):
    file = write_npz(tmp_path, steps(states=None))
    with zipfile.ZipFile(file, "a") as archive, archive.open("states.npy", "w") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (14, 10**12)}
        np.lib.format.write_array_header_1_0(stream, header)
    assert "the limit is 8 GiB" in refusal(file)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_git_lfs_pointer_is_named(tmp_path, kind):
    path = written(kind, tmp_path, steps())
    for file in [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]:
        file.write_text(LFS_POINTER)
    assert "is a Git LFS pointer. Run `git lfs pull`" in refusal(path)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("shared_reward", [True, False])
@pytest.mark.parametrize("factors", [(1, 1), (1, 3)], ids=["equal", "unequal"])
def test_agents_rewards_are_combined_as_the_environment_does(
    tmp_path, expected, monkeypatch, kind, shared_reward, factors
):
    spec = replace(expected.spec, shared_reward=shared_reward)
    opened = SimpleNamespace(spec=spec), SimpleNamespace(name="battle")
    monkeypatch.setattr("marlkit.data.loading.open_env", lambda env: nullcontext(opened))
    present = steps()["actions"] > 0
    rewards = steps()["rewards"][:, None] * present * factors
    data = load_dataset(written(kind, tmp_path, steps(rewards=rewards)), env="battle")
    team_rewards = [
        spec.team_reward(dict(enumerate(row[is_present])))
        for row, is_present in zip(rewards, present, strict=True)
    ]
    np.testing.assert_array_equal(whole(data, "rewards"), team_rewards)


def test_a_rounding_error_does_not_make_a_shared_reward_a_sum(tmp_path, expected):
    rewards = steps()["rewards"][:, None] * np.array([1, 1 + 1e-9])
    data = load_dataset(write_npz(tmp_path, steps(rewards=rewards)))
    np.testing.assert_allclose(data.returns, expected.returns)


@pytest.mark.parametrize("kind", FORMATS)
def test_an_assumed_timeout_may_not_discard_most_of_the_reward(tmp_path, kind):
    path = written(kind, tmp_path, steps(rewards=marking(2).astype(float)))
    assert "give an episode_length (--episode-length) above 5" in refusal(path)
    assert endings(path, episode_length=LIMIT + 1) == [OVER] * 4


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("is_terminal", "terminals, truncations or dones"),
        ("TimeLimit.truncated", "terminals, truncations or dones"),
        ("terminal_observation", "next_observations or final_observations"),
        ("obs_next", "next_observations or final_observations"),
        ("filled", "lengths"),
        ("episode_limit", "the argument episode_length"),
        ("available_actions", "masks"),
        ("alive", "masks"),
        ("global_state", "states"),
    ],
)
def test_an_unknown_field_that_could_change_the_episodes_is_refused(tmp_path, name, replacement):
    fields = steps(masks=None, states=None, **{name: np.ones(14)})
    message = refusal(write_npz(tmp_path, fields))
    assert f"{name!r} is unknown" in message
    assert f"Supply its content as {replacement}" in message


def test_harmless_and_redundant_fields_are_ignored(tmp_path, expected):
    names = "log_probs values episode_returns rnn_states episode_ids alive share_obs next_actions"
    fields = steps(**dict.fromkeys(names.split(), np.ones(3)))
    assert_same_steps(load_dataset(write_npz(tmp_path, fields)), expected)


def test_a_vaults_fields_have_the_names_of_plain_arrays(tmp_path, expected):
    fields = steps(masks=None, legals=steps()["masks"])
    assert_same_steps(load_dataset(write_vault(tmp_path / "known", fields)), expected)
    fields = steps(masks=None, legal_action_mask=steps()["masks"])
    assert "'legal_action_mask' is unknown" in refusal(write_vault(tmp_path, fields))


def test_a_field_that_is_stored_twice_is_refused(tmp_path):
    file = write_npz(tmp_path, steps())
    with zipfile.ZipFile(file, "a") as archive, archive.open("rewards", "w") as stream:
        np.save(stream, np.zeros(14))
    assert "two fields named rewards" in refusal(file)
    finals = plain_layouts()["end to end, finals apart"]["final_states"]
    for layout in ("next rows", "end to end, a row more"):
        fields = plain_layouts()[layout]
        assert len(load_dataset(write_npz(tmp_path, fields | {"final_states": finals}))) == 4
        file = write_npz(tmp_path, fields | {"final_states": finals + 1})
        assert "have different final rows" in refusal(file)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": np.full((14, 30), 2**24 + 1)}, "an integer that float32 cannot represent"),
        ({"masks": None, "actions": np.full((14, 2), -1).astype("u1")}, "-1 cast to uint8"),
        ({"states": None, "next_states": np.ones((14, 30))}, "it has no field states"),
    ],
)
def test_a_value_that_would_be_lost_is_refused(tmp_path, changes, message):
    assert message in refusal(write_npz(tmp_path, steps(**changes)))


def test_either_container_holds_either_layout(tmp_path, expected):
    file = write_npz(tmp_path, {name: array[EPISODES] for name, array in battles().items()})
    assert_same_steps(load_dataset(file), expected, finals=True)
    assert load_dataset(file).won.tolist() == [1, 0, 0, 0]
    assert_same_steps(load_dataset(write(tmp_path / "plain.hdf5", steps())), expected)


def test_episode_length_may_not_contradict_a_marlkit_dataset(tmp_path, expected):
    expected.save(tmp_path / "saved")
    assert len(load_dataset(tmp_path / "saved", episode_length=LIMIT)) == 4
    assert "a time limit of 5 steps" in refusal(tmp_path / "saved", episode_length=9)
