"""How near the SMAC simulator is to the real game: `python benchmarks/fidelity.py FOLDER`.

The folder holds the evidence that docs/simulator.md lists: policies/index.json with the agents
beside it, and recordings/3m_medium.h5.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import marlkit
import one_step
from marlkit.reports.tables import markdown_table
from marlkit_wrappers.smac_sim import kernel
from marlkit_wrappers.smac_sim.records import FIRST_MOVE, FIRST_TARGET

EPISODES, SEED = 1000, 2027
FITTED_EPISODES = 1600
CLOSEST_ENEMY_WINS = {
    "2s3z": 0.90,
    "3s5z": 0.42,
    "10m_vs_11m": 0.12,
    "5m_vs_6m": 0.0,
    "3s_vs_5z": 0.0,
    "corridor": 0.0,
    "27m_vs_30m": 0.0,
}
"""On the real game, as published."""


def play_policies(folder, episodes=EPISODES, **options):
    """For each policy, its entry in the index and its evaluation in the simulator."""
    for entry in json.loads((folder / "policies" / "index.json").read_text()):
        policy = marlkit.load_policy(folder / "policies" / entry["file"])
        env = marlkit.make_env(f"smac-sim/{entry['map']}", **options)
        yield entry, marlkit.evaluate(policy, env, episodes, SEED)


def gaps_by_map(results):
    gaps = defaultdict(list)
    for entry, evaluation in results:
        gaps[entry["map"]].append(abs(evaluation.win_rate - entry["win_rate"]))
    return {name: np.mean(each) for name, each in gaps.items()}


def attack_the_closest(name, episodes=EPISODES, *, masked=False):
    """The win rate of SMAC's heuristic: each ally attacks its closest enemy until that is dead.

    It knows where all enemies are, and ignores the masks. If `masked`, it chooses anew at every
    step, and walks towards an enemy that it may not yet attack.
    """
    team = marlkit.make_env(f"smac-sim/{name}", illegal="stop").team
    team.reset(SEED + np.arange(episodes))
    copies, wins, targets = np.arange(episodes), 0, None
    while len(copies):
        allies, enemies = np.split(team.units[["x", "y", "health"]][copies], [team.spec.size], 1)
        x, y = (enemies[axis][:, None] - allies[axis][..., None] for axis in "xy")
        apart = np.where(enemies["health"][:, None] > 0, np.hypot(x, y), np.inf)
        closest = apart.argmin(2)
        targets = closest if masked or targets is None else targets
        targets = np.where(np.take_along_axis(enemies["health"], targets, 1) > 0, targets, closest)
        if masked:
            x, y, apart = (
                np.take_along_axis(v, targets[..., None], 2)[..., 0] for v in (x, y, apart)
            )
            moves = FIRST_MOVE + np.stack([y, -y, x, -x]).argmax(0)
            frame = team.step(np.where(apart <= 6, FIRST_TARGET + targets, moves), copies)
        else:
            frame = team.run(kernel.PLAY, copies, FIRST_TARGET + targets)
        wins += (frame.won == 1).sum()
        going = ~(frame.terminated | frame.truncated)
        copies, targets = copies[going], targets[going]
    return wins / episodes


def clone(data, episodes=EPISODES, **options):
    policy = marlkit.pretrain("madt", data, **options)
    return marlkit.evaluate(policy, "smac-sim/3m", episodes, SEED).win_rate


def _pair(ours, theirs):
    return f"{ours:.1f}" + ("" if theirs is None else f" ({theirs:.1f})")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = list(play_policies(folder))
    gaps = gaps_by_map(results)
    rows = [
        (
            entry["file"],
            f"{played.win_rate:.1%} ({entry['win_rate']:.1%})",
            _pair(played.mean_return, entry.get("mean_return")),
            _pair(played.mean_length, entry.get("mean_length")),
            f"{gaps[entry['map']]:.2f}",
        )
        for entry, played in results
    ]
    print(markdown_table(["Policy", "Wins (real)", "Return", "Length", "Gap on the map"], rows))
    print(f"\nMean gap over the maps: {np.mean(list(gaps.values())):.3f}\n")

    rows = [
        (name, f"{real:.0%}", *(f"{attack_the_closest(name, masked=m):.0%}" for m in (False, True)))
        for name, real in CLOSEST_ENEMY_WINS.items()
    ]
    print(markdown_table(["Attack the closest", "Real", "SMAC's rule", "Within the masks"], rows))

    data = marlkit.load_dataset(folder / "recordings" / "3m_medium.h5")
    found = one_step.errors(list(data)[FITTED_EPISODES:])
    print("\n" + markdown_table(["One step", "Error"], [(k, f"{v:.3f}") for k, v in found.items()]))
    for net in ("mlp", "transformer"):
        print(f"\nA clone of the recorded player ({net}) wins {clone(data, net=net):.1%}")
