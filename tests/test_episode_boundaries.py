"""The conventions by which D4RL, d3rlpy, OG-MARL and PettingZoo mark the ends of episodes."""

import numpy as np
import pytest

from marlkit import NO_ACTION, Ending, MarlkitError, load_dataset
from recordings import whole
from test_importers import write_npz, write_vault

TERMINATED, TRUNCATED, UNSEEN = Ending
AGENT_COUNT, LIMIT = 3, 6


def generate_episodes(seed):
    """Padded arrays of episodes whose agents terminate at random steps, or reach `LIMIT`."""
    rng = np.random.default_rng(seed)
    last_steps = rng.integers(LIMIT + 2, size=(8, 1, AGENT_COUNT))
    last_steps[:3, 0] = [0, 3, 3], [1, LIMIT - 1, LIMIT], [LIMIT] * 3
    steps = np.arange(LIMIT)[:, None]
    present = steps <= last_steps
    observations = rng.random((8, LIMIT + 1, AGENT_COUNT, 2), np.float32)
    return {
        "observations": observations[:, :-1],
        "next_observations": observations[:, 1:],
        "actions": np.where(present, rng.integers(1, 4, size=present.shape), NO_ACTION),
        "rewards": rng.random((8, LIMIT)),
        "terminations": steps == last_steps,
        "truncations": (steps == LIMIT - 1) & (last_steps >= LIMIT),
    }


def concatenate_episodes(seed=0):
    """Episodes end to end with one flag of each kind for the team, and their lengths."""
    fields = generate_episodes(seed)
    is_step = (fields["actions"] != NO_ACTION).any(-1)
    fields = {name: array[is_step] for name, array in fields.items()}
    lengths, timeouts = is_step.sum(1), fields.pop("truncations").any(-1)
    del fields["terminations"]
    is_last = np.isin(np.arange(lengths.sum()), lengths.cumsum() - 1)
    return fields | {"terminals": is_last & ~timeouts, "timeouts": timeouts}, lengths


def compute_endings(fields, lengths, truncated=TRUNCATED):
    return np.where(fields["terminals"][lengths.cumsum() - 1], TERMINATED, truncated).tolist()


def omit_fields(fields, *names):
    return {name: array for name, array in fields.items() if name not in names}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_padded", [True, False])
@pytest.mark.parametrize("flag_names", ["terminations", "dones"])
@pytest.mark.parametrize("absence", ["action -1", "empty mask", "no-op mask", "held flag"])
def test_flags_for_each_agent_give_the_same_episodes(
    tmp_path, monkeypatch, seed, is_padded, flag_names, absence
):
    monkeypatch.setattr("marlkit.data.conversion.SHARD_BYTES", 1000)
    fields = generate_episodes(seed)
    actions, survivors = fields["actions"], fields["truncations"][:, -1]
    present = actions != NO_ACTION
    is_step, is_timeout = present.any(-1), survivors.any(-1)
    if absence != "action -1":
        fields["actions"] = np.where(present, actions, 2 if absence == "held flag" else 0)
    if absence == "held flag":
        fields["terminations"] = np.logical_or.accumulate(fields["terminations"], axis=1)
    if absence.endswith("mask"):
        no_op = ~present & (absence == "no-op mask")
        fields["masks"] = np.stack([no_op, present, present, present], -1)
        fields["final_masks"] = fields["masks"][np.arange(8), is_step.sum(1) - 1]
    if flag_names == "dones":
        fields["dones"] = fields.pop("terminations") | fields.pop("truncations")
        # Without truncations, every end at the time limit is read as a timeout.
        survivors, is_timeout = present[:, -1], is_step[:, -1]
    if not is_padded:
        fields = {k: v if k == "final_masks" else v[is_step] for k, v in fields.items()}
    data = load_dataset(write_npz(tmp_path, fields), episode_length=LIMIT)
    np.testing.assert_array_equal(data.lengths, is_step.sum(1))
    np.testing.assert_array_equal(whole(data, "actions"), actions[is_step])
    np.testing.assert_array_equal(data.endings, np.where(is_timeout, TRUNCATED, TERMINATED))
    final_presence = np.array([episode.masks[-1].any(-1) for episode in data])
    np.testing.assert_array_equal(final_presence[is_timeout], survivors[is_timeout])


def test_a_vaults_dead_agents_are_absent_while_their_terminals_are_held(tmp_path):
    fields = omit_fields(generate_episodes(0), "next_observations", "rewards")
    actions = fields["actions"]
    is_step = (actions != NO_ACTION).any(-1)
    fields["terminals"] = np.logical_or.accumulate(fields.pop("terminations"), axis=1)
    fields |= {"actions": actions.clip(0), "rewards": np.ones(actions.shape)}
    fields = {name: array[is_step] for name, array in fields.items()}
    data = load_dataset(write_vault(tmp_path, fields, index=is_step.sum()))
    np.testing.assert_array_equal(whole(data, "actions"), actions[is_step])
    np.testing.assert_array_equal(data.returns, is_step.sum(1))


def test_an_agent_that_acts_after_its_cleared_flag_is_refused(tmp_path):
    fields = generate_episodes(0)
    fields["actions"] = fields["actions"].clip(0)
    message = "terminations is set for an agent that then acts, in episode 0 at step 1. Give"
    with pytest.raises(MarlkitError, match=message):
        load_dataset(write_npz(tmp_path, fields))


def test_a_terminal_overrides_a_timeout_and_an_unfinished_episode_is_kept(tmp_path):
    fields, lengths = concatenate_episodes()
    fields["timeouts"] |= fields["terminals"]
    fields = {name: np.concatenate([array, array[:2]]) for name, array in fields.items()}
    data = load_dataset(write_npz(tmp_path, fields))
    assert data.lengths.tolist() == [*lengths, 2]
    assert data.endings.tolist() == [*compute_endings(fields, lengths), TRUNCATED]


def test_episode_terminals_include_the_timeouts(tmp_path):
    fields, lengths = concatenate_episodes()
    fields["episode_terminals"] = fields["terminals"] | fields.pop("timeouts")
    data = load_dataset(write_npz(tmp_path, omit_fields(fields, "next_observations")))
    assert data.lengths.tolist() == lengths.tolist()
    assert data.endings.tolist() == compute_endings(fields, lengths, UNSEEN)


@pytest.mark.parametrize("episode_length", [None, LIMIT])
def test_next_observations_show_the_timeouts_that_were_dropped(tmp_path, episode_length):
    fields, lengths = concatenate_episodes()
    expected_endings, timeouts = compute_endings(fields, lengths), fields.pop("timeouts")
    fields = {name: array[~timeouts] for name, array in fields.items()}
    data = load_dataset(write_npz(tmp_path, fields), episode_length=episode_length)
    np.testing.assert_array_equal(data.lengths, lengths - timeouts[lengths.cumsum() - 1])
    assert data.endings.tolist() == expected_endings


def test_shuffled_transitions_are_refused(tmp_path):
    fields, lengths = concatenate_episodes()
    order = np.random.default_rng(0).permutation(lengths.sum())
    fields["actions"] = fields["actions"].clip(0)
    for names in ((), ("timeouts",)):
        shuffled = {name: array[order] for name, array in omit_fields(fields, *names).items()}
        with pytest.raises(MarlkitError, match=r"next_observations differs .* in order"):
            load_dataset(write_npz(tmp_path, shuffled))


def test_the_observation_after_an_automatic_reset_is_not_final(tmp_path):
    fields, lengths = concatenate_episodes()
    fields["next_observations"] = np.roll(fields["observations"], -1, axis=0)
    data = load_dataset(write_npz(tmp_path, fields))
    assert data.endings.tolist() == compute_endings(fields, lengths, UNSEEN)


@pytest.mark.parametrize("name", ["dones", "terminals", "timeouts"])
def test_a_flag_that_is_never_set_marks_nothing(tmp_path, name):
    fields = {"obs": np.ones((12, 2, 3)), "actions": np.ones((12, 2)), "rewards": np.ones(12)}
    file = write_npz(tmp_path, fields | {name: np.zeros(12)})
    assert load_dataset(file, episode_length=4).lengths.tolist() == [4, 4, 4]
    with pytest.raises(MarlkitError, match=f"{name} is never set.*episode_length"):
        load_dataset(file)
    with pytest.raises(MarlkitError, match="do not divide into episodes of 5"):
        load_dataset(file, episode_length=5)


def test_several_episodes_in_one_padded_row_are_refused(tmp_path):
    fields, _ = concatenate_episodes()
    file = write_npz(tmp_path, {name: array[None] for name, array in fields.items()})
    with pytest.raises(MarlkitError, match="ends several episodes in row 0"):
        load_dataset(file)


@pytest.mark.parametrize("padding_action", [NO_ACTION, 0])
def test_padding_is_not_read_as_steps(tmp_path, padding_action):
    shapes = {"obs": (2, 5, 2, 3), "actions": (2, 5, 2), "rewards": (2, 5)}
    fields = {name: np.ones(shape) for name, shape in shapes.items()}
    fields["obs"][1, 3:] = fields["rewards"][1, 3:] = 0
    fields["actions"][1, 3:] = padding_action
    with pytest.raises(MarlkitError, match=r"padding .* in episode 1 at step 4. Add lengths"):
        load_dataset(write_npz(tmp_path, fields))
    assert load_dataset(write_npz(tmp_path, fields | {"lengths": [5, 3]})).steps == 8
