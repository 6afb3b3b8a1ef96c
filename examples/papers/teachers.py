"""The best teacher that we have for each SMAC map."""

import torch

import marlkit


def best_teacher(env, steps=1_000_000):
    """MAPPO after `steps`, but on two of the simulator's maps, where that wins too seldom."""
    special = {"smac-sim/3s_vs_4z": kiting_teacher, "smac-sim/2s_vs_1sc": resting_teacher}
    return special[env]() if env in special else marlkit.train("mappo", env, steps=steps)


def kiting_teacher():
    """From scratch, MAPPO wins 12% after 3 million steps. So the zealots start out weak."""
    policy = marlkit.train("mappo", "smac-sim/3s_vs_3z", room="smac-sim/3s_vs_4z", steps=600_000)
    options = {"steps": 500_000, "round_steps": 4096, "lr": 2e-3, "entropy": 0.02, "rescale": True}
    for health in (40, 60, 80, 100):
        weakened = {"units": {"zealot": {"health": health}}}
        policy = marlkit.finetune(policy, f"smac-sim/3s_vs_4z(scenario={weakened})", **options)
    return policy


def resting_teacher():
    """From scratch, neither MAPPO nor QMIX finds a win. So PPO starts from a clone of a script."""
    env = "smac-sim/2s_vs_1sc"
    data = marlkit.collect(rest_between_attacks, env, 400, epsilon=0.01)
    options = {"net": "mlp", "previous_action": True, "updates": 1500, "batch_steps": 2048}
    policy = marlkit.pretrain("madt", data, gamma=0.998, **options)
    return marlkit.finetune(
        policy, env, steps=1_500_000, round_steps=8192, gamma=0.998, entropy=1e-3
    )


def rest_between_attacks(seen):
    """Leave when hurt, and come back once both stalkers have their shields again."""
    _, distance, x, y, enemy_health = seen[:, 4:9].T
    sees_ally, ally_shield, health, shield = seen[:, [9, 14, 15, 16]].T
    stop, north, south, attack = 1, 2, 3, 6
    scores = torch.zeros(len(seen), 7)
    scores[:, north:attack] = 1 + torch.stack([y, -y, x, -x], 1)
    scores[distance == 0, north], scores[:, attack] = 2, 5
    scores[(shield < 0.1) & (health < 0.6) & (enemy_health > 0.25), south] = 8
    is_waiting = (shield < 0.99) | ((sees_ally > 0) & (ally_shield < 0.99))
    scores[is_waiting & (distance == 0), stop] = 9
    return scores
