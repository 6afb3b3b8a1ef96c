"""Small battles in the SMAC simulator, on open ground."""

import numpy as np

import marlkit

STOP, NORTH, SOUTH, EAST, WEST, ATTACK = 1, 2, 3, 4, 5, 6
HARMLESS = {"speed": 0, "weapon": {"damage": 0, "bonus": 0}}


class Skirmish:
    """Each unit is `(kind, x, y)`. Enemies stand guard, unless `fields` say otherwise.

    `allies` and `enemies` are the units of all copies, `[copies, units]`, in the order given.
    A kind such as "dummy stalker" has a stalker's body, and neither moves nor harms.
    """

    def __init__(self, allies, enemies, copies=1, **fields):
        dummies = {
            kind: {"like": kind.removeprefix("dummy ")} | HARMLESS
            for kind, *_ in allies + enemies
            if kind.startswith("dummy ")
        }
        armies = {
            side: [{"unit": kind, "at": at} for kind, *at in army]
            for side, army in (("allies", allies), ("enemies", enemies))
        }
        fields["units"] = dummies | fields.get("units", {})
        scenario = {"terrain": "field", "order": "guard", "limit": 500} | armies | fields
        self.team = marlkit.make_env("smac-sim/3m", scenario=scenario).team
        self.frame = self.team.reset(np.arange(copies))
        units, size = self.team.units, len(allies)
        # The shuffle is undone, so that ATTACK + k is the k-th enemy given.
        units[:, size:] = np.take_along_axis(units[:, size:], units["rank"][:, size:].argsort(), 1)
        assert (units["rank"] == np.arange(units.shape[1])).all(), "give the allies in SMAC's order"
        self.allies, self.enemies = units[:, :size], units[:, size:]

    def play(self, *actions, steps=1):
        """Play the same actions in every copy. Returns the first copy's rewards."""
        copies, rewards = np.arange(len(self.allies)), []
        for _ in range(steps):
            self.frame = self.team.step(np.tile(actions, (len(copies), 1)), copies)
            rewards.append(self.frame.rewards[0].sum())
        return rewards


def lost(units):
    """Health and shields, in the first copy."""
    return (units["max_health"] + units["max_shield"] - units["health"] - units["shield"])[
        0
    ].tolist()


def play_at_random(team, seeds, steps=10_000):
    """Yields the running copies and their frame, from the reset on."""
    rng, copies = np.random.default_rng(0), np.arange(len(seeds))
    frame = team.reset(np.array(seeds))
    for _ in range(steps):
        yield copies, frame
        going = ~(frame.terminated | frame.truncated)
        if not going.any():
            return
        masks, copies = frame.masks[going], copies[going]
        frame = team.step(marlkit.greedy_actions(rng.random(masks.shape), masks), copies)
