"""One simulated step beside the real game's, on recordings of 3m.

A recording holds neither the enemies' cooldowns nor their targets. So several copies of the
simulator follow each episode. Before each step, all take the recorded positions, health and
allied cooldowns, and play the recorded actions. They are scored, and then those that came
nearest are copied over the rest: a particle filter, which knows the past and not the future.
"""

import numpy as np

import marlkit
from marlkit_wrappers.smac_sim.records import NEVER

PARTICLES = 32
ALLIES, HEALTH, DAMAGE, COOLDOWN, CENTRE, SPAN = 3, 45, 6, 15, 16, 28


def decode(states):
    """Health `[T,6]`, places `[T,6,2]` and the allies' cooldowns `[T,3]`."""
    allies, enemies = states[:, :12].reshape(-1, 3, 4), states[:, 12:21].reshape(-1, 3, 3)
    health = np.concatenate([allies[..., 0], enemies[..., 0]], 1) * HEALTH
    places = np.concatenate([allies[..., 2:], enemies[..., 1:]], 1) * SPAN + CENTRE
    return health.round(2), places, allies[..., 1] * COOLDOWN


def follow(team, episode, rng):
    """For each step, the real health and places before and after it, and the particles' after."""
    health, places, cooldowns = decode(episode.states)
    copies = np.arange(PARTICLES)
    team.reset(rng.integers(1 << 32, size=PARTICLES))
    particles = team.snapshot(copies)
    for units in particles["units"]:
        # The enemies take the recorded order, and with it their own goals.
        enemies = units[ALLIES:]
        x, y = places[0, ALLIES:].T
        enemies[:] = enemies[
            np.hypot(enemies["x"] - x[:, None], enemies["y"] - y[:, None]).argmin(1)
        ]
    for step, actions in enumerate(episode.actions[: -1 if episode.ending else None]):
        units, cooling = particles["units"], cooldowns[step] > 0
        units["health"], (units["x"], units["y"]) = health[step], places[step].T
        allies = units[:, :ALLIES]
        allies["strikes_at"][:, cooling] = NEVER
        allies["cooldown"] = np.where(cooling, cooldowns[step], allies["cooldown"].clip(max=0))
        team.restore(particles)
        team.step(np.tile(actions, (PARTICLES, 1)), copies)
        particles = team.snapshot(copies)
        units = particles["units"]
        misses = np.linalg.norm(np.stack([units["x"], units["y"]], -1) - places[step + 1], axis=-1)
        yield health[step], health[step + 1], places[step], units["health"], misses
        wrong = abs(units["health"] - health[step + 1]) > 0.1
        weights = 0.02 ** wrong.sum(1) / (1 + (misses * (health[step + 1] > 0)).sum(1) / 0.15)
        generators = particles["battle"]["generator"].copy()
        particles = particles[rng.choice(copies, PARTICLES, p=weights / weights.sum())]
        particles["battle"]["generator"] = generators


def errors(episodes, **scenario):
    """Means over particles, steps and living units."""
    team = marlkit.make_env("smac-sim/3m", illegal="stop", scenario=scenario).team
    rng = np.random.default_rng(0)
    steps = [step for episode in episodes for step in follow(team, episode, rng)]
    before, after, places, simulated, misses = map(np.array, zip(*steps, strict=True))
    health_errors = abs(simulated - after[:, None]).mean(1)
    found = {}
    for side, slots in (("ally", slice(ALLIES)), ("enemy", slice(ALLIES, None))):
        found[f"{side} position"] = misses.mean(1)[:, slots][after[:, slots] > 0].mean()
        found[f"{side} health"] = health_errors[:, slots][before[:, slots] > 0].mean()
    return found | _wrong_targets(before, after, places, simulated)


def _wrong_targets(before, after, places, simulated):
    """The share of the enemies' real shots whose victim a model misses, where there is a choice.

    The simulator is judged where it fires as many shots as the game did.
    """
    alive = before > 0
    real = np.ceil((before - after)[:, :ALLIES] / DAMAGE)
    ours = np.ceil((before[:, None] - simulated)[..., :ALLIES] / DAMAGE)
    fired = real.sum(1) * (alive[:, :ALLIES].sum(1) > 1)
    judged = (ours.sum(2) == fired[:, None]) & (fired[:, None] > 0)
    missed = (real[:, None] - ours).clip(min=0).sum(2)
    # The baseline is told which of its enemies' shots to count, in the way that suits it best.
    apart = np.linalg.norm(places[:, ALLIES:, None] - places[:, None, :ALLIES], axis=-1)
    nearest = np.where(alive[:, None, :ALLIES], apart, np.inf).argmin(2)
    aimed = ((nearest[..., None] == np.arange(ALLIES)) & alive[:, ALLIES:, None]).sum(1)
    return {
        "enemy target": (missed * judged).sum() / (fired[:, None] * judged).sum(),
        "enemy target, if always the nearest": (real - aimed).clip(min=0)[fired > 0].sum()
        / fired.sum(),
    }
