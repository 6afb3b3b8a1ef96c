"""The simulator against the real game's evidence, and what is learned in it."""

from itertools import islice

import numpy as np
import pytest

import fidelity
import marlkit
import one_step

OTHER_MARINES = {"units": {"marine": {"speed": 1.6, "weapon": {"damage": 7, "period": 1.2}}}}
TUNING_AGENT_COUNT = 13
"""The simulator was tuned on the first agents of index.json."""


@pytest.fixture(scope="module")
def recordings(smac_data):
    return marlkit.load_dataset(smac_data / "recordings" / "3m_medium.h5")


def test_real_policies_win_as_often_as_in_the_game(smac_data):
    results = list(fidelity.play_policies(smac_data, episodes=128))
    assert len(results) == 29
    for subset, map_count in ((results[:TUNING_AGENT_COUNT], 9), (results, 11)):
        gaps = fidelity.gaps_by_map(subset)
        assert len(gaps) == map_count
        assert np.mean(list(gaps.values())) < 0.15
        assert max(gaps["3m"], gaps["8m"]) < 0.1


def test_other_rules_widen_the_gap(smac_data):
    near_sighted = {name: {"weapon": {"range": 2}} for name in ("marine", "stalker")}
    played = fidelity.play_policies(smac_data, episodes=16, scenario={"units": near_sighted})
    gaps = fidelity.gaps_by_map(islice(played, TUNING_AGENT_COUNT))
    assert np.mean(list(gaps.values())) > 0.25


@pytest.mark.parametrize(("name", "real"), fidelity.CLOSEST_ENEMY_WINS.items())
def test_attacking_the_closest_wins_as_published(name, real):
    assert fidelity.attack_the_closest(name, episodes=256) == pytest.approx(real, abs=0.2)


def test_one_step_matches_held_out_recordings(recordings):
    held_out = list(recordings)[-60:]
    found, wrong = one_step.errors(held_out), one_step.errors(held_out, **OTHER_MARINES)
    limits = {
        "ally position": 0.01,
        "enemy position": 0.04,
        "ally health": 1.3,
        "enemy health": 0.1,
    }
    for name, limit in limits.items():
        assert found[name] < limit < wrong[name], name
    assert found["enemy target"] < found["enemy target, if always the nearest"] / 2


def test_a_clone_of_the_recorded_player_wins_about_as_often(recordings):
    assert 0.35 < fidelity.clone(recordings, episodes=512, net="mlp") < 0.75


def test_mappo_learns_3m():
    trained, untrained = (marlkit.train("mappo", "smac-sim/3m", steps=s) for s in (300_000, 1))
    assert marlkit.evaluate(trained, "smac-sim/3m", 200).win_rate > 0.8
    assert marlkit.evaluate(untrained, "smac-sim/3m", 200).win_rate < 0.5
