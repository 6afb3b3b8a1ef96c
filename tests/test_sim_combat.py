"""The simulator's weapons, movement and enemies, against figures worked out by hand."""

import numpy as np
import pytest
from scipy import stats

import marlkit
from skirmish import ATTACK, EAST, NORTH, SOUTH, STOP, WEST, Skirmish, lost


@pytest.mark.parametrize(
    ("attacker", "target", "damage"),
    [
        ("marine", "marine", 6),
        ("marine", "marauder", 5),
        ("marine", "zealot", 6),
        ("marauder", "marine", 10),
        ("marauder", "marauder", 19),
        ("stalker", "stalker", 14),
        ("stalker", "zealot", 10),
        ("zealot", "marine", 16),
        ("zealot", "marauder", 14),
        ("zergling", "marauder", 4),
        ("hydralisk", "marine", 12),
        ("colossus", "marauder", 38),
        ("spinecrawler", "stalker", 30),
        ("baneling", "marine", 35),
        ("baneling", "marauder", 19),
    ],
)
def test_the_damage_of_one_attack(attacker, target, damage):
    reach = 0.85 if attacker in ("zealot", "zergling", "baneling") else 4
    fight = Skirmish([(attacker, 16, 16)], [(f"dummy {target}", 16, 16 - reach)])
    fight.play(ATTACK)
    fight.play(STOP, steps=2)
    assert lost(fight.enemies) == [damage]


def test_armour_applies_to_what_passes_the_shields_and_never_stops_a_hit():
    fight = Skirmish([("marine", 16, 16)], [("dummy zealot", 16, 12)])
    fight.enemies["shield"], fight.enemies["hurt_at"] = 2, 0
    fight.play(ATTACK)
    assert (fight.enemies["shield"].item(), fight.enemies["health"].item()) == (0, 100 - 3)
    fight.enemies["armour"] = 50
    fight.play(ATTACK, steps=2)
    assert fight.enemies["health"].item() == 97 - 0.5


def test_the_marines_period_is_uniform_over_the_games_range():
    fight = Skirmish([("marine", 16, 16)], [("dummy marine", 16, 12)], copies=2000)
    fight.play(ATTACK)
    periods = fight.allies["cooldown"][:, 0] + 7
    assert stats.kstest(periods, stats.uniform(12.7728, 3).cdf).pvalue > 0.01
    assert stats.kstest(periods, stats.uniform(13.7728, 3).cdf).pvalue < 1e-6


@pytest.mark.parametrize(("place", "loops"), [((16, 12), 0), ((20, 16), 1), ((16, 20), 2)])
def test_turning_delays_a_shot_by_a_loop_for_each_62_degrees(place, loops):
    fight = Skirmish([("marine", 16, 16)], [("dummy marine", *place)], copies=300)
    fight.play(ATTACK)
    assert fight.allies["cooldown"].mean() == pytest.approx(14.27 - 7 + loops, abs=0.2)


@pytest.mark.parametrize(("then", "damage"), [(ATTACK, 10), (STOP, 0), (NORTH, 0)])
def test_another_order_spoils_the_wind_up(then, damage):
    fight = Skirmish([("stalker", 16, 16)], [("dummy marine", 16, 12)])
    fight.allies["cooldown"] = 7
    fight.play(ATTACK)
    assert fight.allies["cooldown"].item() <= 0
    fight.play(then)
    assert lost(fight.enemies) == [damage]


def test_a_missile_takes_time_and_outlives_its_unit():
    fight = Skirmish([("marauder", 16, 16), ("marine", 4, 4)], [("dummy marine", 16, 10.5)])
    fight.allies["cooldown"] = 7
    fight.play(ATTACK, STOP)
    assert (fight.allies["cooldown"][0, 0] > 20, lost(fight.enemies)) == (True, [0])
    fight.allies["health"][:, 0] = 0
    fight.play(STOP, STOP)
    assert lost(fight.enemies) == [10]


def test_a_beam_burns_across_the_line_of_fire_and_spares_friends():
    enemies = [("dummy marine", *at) for at in ((16, 11), (17.5, 11), (14, 11), (16, 10), (16, 12))]
    fight = Skirmish([("colossus", 16, 16), ("marine", 15, 11)], enemies)
    fight.play(ATTACK, STOP, steps=3)
    assert (lost(fight.enemies), lost(fight.allies)) == ([40, 40, 0, 0, 0], [0, 0])


def test_a_baneling_that_is_killed_explodes_and_sets_off_others():
    banelings = [("baneling", 16, 12), ("baneling", 10, 12)]
    allies = [("baneling", 18, 12), ("marine", 16, 16), ("zealot", 16, 14.5)]
    still = {"baneling": {"speed": 0}}
    fight = Skirmish(allies, [*banelings, ("dummy zealot", 20, 12)], units=still)
    fight.enemies["health"][:, 0], fight.allies["health"][:, 0] = 1, 15
    fight.play(STOP, ATTACK, STOP)
    assert lost(fight.allies) == [30, 0, 35]
    assert lost(fight.enemies) == [30, 0, 35]


def test_shields_come_back_after_ten_seconds_and_earn_reward_as_in_smac():
    fight = Skirmish([("marine", 16, 16)], [("dummy zealot", 16, 12)])
    point = 20 / (200 + 10 + 150)
    assert fight.play(ATTACK) == [pytest.approx(6 * point)]
    rewards = fight.play(STOP, steps=30)
    # The hit lands in the step's second loop, and 160 loops later 2 a second return.
    assert np.array(rewards) / point == pytest.approx([0] * 19 + [0.75, *[1] * 5, 0.25] + [0] * 4)


def test_zerg_regenerate_at_once():
    fight = Skirmish([("zergling", 4, 4)], [("dummy marine", 20, 20)])
    fight.allies["health"] = 10
    fight.play(STOP, steps=20)
    assert fight.allies["health"].item() == pytest.approx(10 + 10 * 0.2734)


def test_a_medivac_heals_for_energy_until_it_has_none():
    fight = Skirmish([("marine", 16, 16), ("medivac", 16, 19)], [("dummy marine", 4, 4)])
    fight.allies["health"][:, 0] = 5
    fight.play(STOP, ATTACK, steps=2)
    assert fight.allies["health"][0, 0] == pytest.approx(5 + 9)
    assert fight.allies["energy"][0, 1] == pytest.approx(50 - 9 * 0.33 + 0.5625, abs=0.05)
    fight.allies["energy"] = 0
    fight.play(STOP, ATTACK, steps=2)
    assert fight.allies["health"][0, 0] == pytest.approx(14 + 0.5625 / 0.33)


def test_an_enemy_medivac_seeks_out_the_hurt():
    fight = Skirmish([("marine", 4, 4)], [("dummy marine", 20, 20), ("medivac", 26, 20)])
    fight.enemies["health"][:, 0] = 5
    fight.play(STOP, steps=16)
    assert lost(fight.enemies) == [0, 0]


@pytest.mark.parametrize(("kind", "reaches_air"), [("marine", True), ("marauder", False)])
def test_only_some_weapons_reach_the_air_and_a_rejected_order_changes_nothing(kind, reaches_air):
    fight = Skirmish([(kind, 16, 16)], [("medivac", 16, 12), ("dummy stalker", 17.5, 12)])
    fight.play(ATTACK + 1)
    first = lost(fight.enemies)[1]
    fight.play(ATTACK, steps=4)
    assert (lost(fight.enemies)[0] > 0) == reaches_air
    assert (lost(fight.enemies)[1] > first) != reaches_air


@pytest.mark.parametrize(
    ("kind", "stride"), [("marine", 1.125), ("stalker", 1.47655), ("spinecrawler", 0)]
)
def test_a_step_is_half_a_second(kind, stride):
    fight = Skirmish([(kind, 16, 16)], [("dummy marine", 4, 4)])
    for action, (x, y) in ((NORTH, (0, 1)), (EAST, (1, 1)), (SOUTH, (1, 0)), (WEST, (0, 0))):
        fight.play(action)
        assert fight.allies[["x", "y"]].item() == pytest.approx((16 + x * stride, 16 + y * stride))


def test_a_medivac_gathers_speed():
    fight = Skirmish([("marine", 4, 4), ("medivac", 8, 16)], [("dummy marine", 28, 4)])
    places = [fight.play(STOP, EAST) and fight.allies["x"][0, 1] for _ in range(5)]
    assert places[0] - 8 == pytest.approx(2.3125 * 0.5**2 / 2, abs=0.1)
    assert places[4] - places[3] == pytest.approx(2.75 / 2)


def test_an_attacker_walks_into_range_and_no_farther():
    fight = Skirmish([("marine", 16, 16)], [("dummy marine", 16, 10.05)])
    fight.play(ATTACK, steps=3)
    assert fight.allies["y"].item() == pytest.approx(16 - 2 * 2.25 / 16)


def test_a_wall_stops_a_unit_where_it_does_in_the_game():
    fight = Skirmish([("marine", 16, 8.2)], [("dummy marine", 4, 20)], terrain="lane")
    fight.play(SOUTH)
    assert fight.allies["y"].item() == 7.3125
    assert fight.frame.masks[0, 0, NORTH : WEST + 1].tolist() == [True, False, True, True]


def test_units_walk_round_foes_and_push_idle_friends():
    allies = [("marine", 10, 16), ("marine", 10, 22), ("marine", 12, 22.1)]
    fight = Skirmish(allies, [("dummy stalker", 12, 16)])
    for _ in range(5):
        fight.play(EAST, EAST, STOP)
        assert np.hypot(fight.allies["x"][0, 0] - 12, fight.allies["y"][0, 0] - 16) > 0.93
    assert (fight.allies["x"][0, :2] > 14.5).all()
    assert fight.enemies[["x", "y"]].item() == (12, 16)
    assert fight.allies["y"][0, 2] > 22.5


def test_friends_that_meet_head_on_pass_on_the_right():
    fight = Skirmish([("marine", 14, 16), ("marine", 16, 16)], [("dummy marine", 4, 4)], copies=20)
    fight.play(EAST, WEST, steps=2)
    assert (fight.allies["x"][:, 0] > fight.allies["x"][:, 1] + 1).all()
    assert (fight.allies["y"][:, 0] < fight.allies["y"][:, 1]).all()


def test_a_colossus_crosses_the_cliff_that_zerglings_must_walk_round():
    fields = {"terrain": "plateau", "order": "hunt", "units": {"colossus": {"health": 9999}}}
    fight = Skirmish([("colossus", 16, 15)], [("zergling", 16, 9)], **fields)
    widest = 0
    while lost(fight.allies) == [0]:
        fight.play(STOP)
        widest = max(widest, abs(fight.enemies["x"].item() - 16))
        assert not fight.frame.truncated.item()
    assert widest > 12
    fight.play(SOUTH, steps=4)
    assert fight.allies["y"].item() < 12


@pytest.mark.parametrize("name", ["corridor", "so_many_baneling"])
def test_an_army_finds_its_way_through_a_narrow_map(name):
    hiding = [{"unit": "marine", "at": [4.5, 4.5]}]
    env = marlkit.make_env(f"smac-sim/{name}", scenario={"allies": hiding})
    env.reset(seed=0)
    while env.agents:
        *_, truncations, _ = env.step({"agent_0": STOP})
    assert not truncations["agent_0"]
    enemies = env.team.units[0, 1:]
    assert np.median(np.hypot(enemies["x"] - 4.5, enemies["y"] - 4.5)) < 6


def test_zerglings_surround():
    lings = [("zergling", 24, 16)] * 8
    tough = {"colossus": {"moves": "walking", "health": 9999}}
    fight = Skirmish([("colossus", 12, 16)], lings, copies=20, order="hunt", units=tough)
    fight.play(STOP, steps=20)
    assert fight.enemies["planted"].mean() > 0.95


def test_an_enemy_turns_on_whoever_aims_at_it_and_otherwise_keeps_its_target():
    tough = {"marine": {"health": 9999}}
    fight = Skirmish(
        [("marine", 12, 16), ("marine", 21, 16)], [("marine", 16, 16)], 20, units=tough
    )
    for actions, target in (
        ((STOP, STOP), 0),
        ((STOP, ATTACK), 1),
        ((STOP, STOP), 1),
        ((ATTACK, ATTACK), 1),
        ((ATTACK, STOP), 0),
    ):
        fight.play(*actions, steps=4)
        assert (fight.enemies["target"] == target).all()


def test_allies_never_react_unordered():
    fight = Skirmish([("marine", 16, 16)], [("marine", 16, 12)])
    fight.play(STOP, steps=6)
    assert (lost(fight.enemies), fight.allies[["x", "y"]].item()) == ([0], (16, 16))
    assert lost(fight.allies)[0] >= 18


def test_near_friends_answer_a_call_for_help():
    enemies = [("dummy marine", 16, 16), ("marine", 19, 16), ("marine", 23, 16)]
    fight = Skirmish([("marine", 11, 16)], enemies)
    fight.play(ATTACK, steps=2)
    assert fight.enemies["target"][0].tolist() == [0, 0, -1]


def test_a_guard_that_loses_its_target_goes_home():
    fast = {"stalker": {"speed": 4}}
    fight = Skirmish([("stalker", 20, 16)], [("zealot", 25, 16)], units=fast)
    fight.play(STOP, steps=2)
    fight.play(WEST, steps=7)
    assert fight.enemies["x"].item() < 22
    fight.play(STOP, steps=12)
    assert fight.enemies["x"].item() == pytest.approx(25, abs=0.3)


def test_neither_side_has_the_first_shot():
    fight = Skirmish([("marine", 16, 16)], [("marine", 16, 12)], copies=2000)
    fight.team.units["health"] = 1
    fight.enemies["target"], fight.enemies["facing_y"], fight.enemies["cooldown"] = 0, 1, 0
    fight.play(ATTACK)
    assert stats.binomtest(int(fight.frame.won.sum()), 2000).pvalue > 0.01
    assert ((fight.team.units["health"] > 0).sum(1) == 1).all()
