"""The simulator as a TeamEnv."""

import zlib
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marlkit import AgentSpec, Frame, MarlkitError, Part, TeamEnv, TeamSpec
from marlkit_wrappers.smac_blocks import Side, observation_blocks, state_blocks
from marlkit_wrappers.smac_sim import kernel
from marlkit_wrappers.smac_sim.drawing import draw
from marlkit_wrappers.smac_sim.kernel import Indices
from marlkit_wrappers.smac_sim.layout import lay_out
from marlkit_wrappers.smac_sim.observation import sizes
from marlkit_wrappers.smac_sim.records import BATTLE, UNIT, WON, Units
from marlkit_wrappers.smac_sim.roster import muster
from marlkit_wrappers.smac_sim.scenario import Scenario
from marlkit_wrappers.smac_sim.terrain import build_terrain
from marlkit_wrappers.smac_sim.threads import share_rows

_NO_ACTIONS = np.zeros((0, 0), np.int64)


class Simulator(TeamEnv):
    """`units [B,U]` and `battles [B]` hold all that changes. The dead are absent."""

    # As in SMAC, a change in the enemies' health counts by its size, even if they heal.
    least_reward = 0.0

    def __init__(self, scenario: Scenario, *, forgiving: bool = False) -> None:
        """If `forgiving`, an illegal action is played as "stop"."""
        self.scenario, self._forgiving = scenario, forgiving
        self.terrain = build_terrain(scenario.drawing)
        self._roster = muster(scenario, self.terrain)
        self._layouts = lay_out(scenario, self._roster, self.terrain)
        self.layout = self._layouts[0]
        features, actions, state_size = sizes(self._roster, self.layout)
        parts = (Part((features,)),)
        team = (AgentSpec(f"agent_{slot}", parts, actions) for slot in range(self.layout["allies"]))
        has_healers = bool(self._roster["max_energy"][: self.layout["allies"]].any())
        self.spec = TeamSpec(
            tuple(team),
            state_size,
            scenario.plan.limit,
            shared_reward=True,
            blocks=observation_blocks(*self._sides(), has_healers),
            state_blocks=state_blocks(*self._sides(), actions),
        )
        self._checksum = zlib.crc32(self._roster.tobytes() + self._layouts.tobytes())
        self._snapshot = np.dtype(
            [("scenario", "i8"), ("battle", BATTLE), ("units", UNIT, (len(self._roster),))]
        )
        self._allocate(0)

    def reset(self, seeds: Indices) -> Frame:
        self._allocate(len(seeds))
        self.battles["generator"] = seeds
        return self.run(kernel.BEGIN, np.arange(len(seeds)))

    def step(self, actions: Indices, copies: Indices) -> Frame:
        if actions.shape != (len(copies), self.spec.size):
            raise MarlkitError("Actions must have the shape [copies, agents].")
        # One type and one memory layout, since the kernel would be compiled anew for each other.
        copies, legal = np.array(copies, np.int64), np.array(actions, np.int64, order="C")
        illegal, _ = kernel.stop_illegal(self.units, self._layouts, copies, legal)
        if illegal >= 0 and not self._forgiving:
            raise MarlkitError(
                f"Agent 'agent_{illegal % self.spec.size}' chose action {actions.flat[illegal]}, "
                'which its mask forbids. With illegal="stop", it would stop instead.'
            )
        return self.run(kernel.PLAY, copies, legal)

    def run(self, job: int, copies: Indices, actions: Indices = _NO_ACTIONS) -> Frame:
        """Call the kernel, which checks neither its indices nor the masks."""
        frame = Frame.blank(self.spec, len(copies))
        world = self.units, self.battles, self._layouts, self.terrain.waypoints, self._roster
        work = partial(kernel.run, job, *world, copies, actions, *vars(frame).values())
        share_rows(work, len(copies), len(self._roster))
        return frame

    def info(self, copy: int) -> dict[str, Any]:
        dead = self.units["health"][copy] <= 0
        return {
            "battle_won": bool(self.battles["outcome"][copy] == WON),
            "dead_allies": int(dead[: self.spec.size].sum()),
            "dead_enemies": int(dead[self.spec.size :].sum()),
        }

    def snapshot(self, copies: Indices) -> NDArray[Any]:
        snapshots = np.zeros(len(copies), self._snapshot)
        snapshots["scenario"] = self._checksum
        snapshots["battle"], snapshots["units"] = self.battles[copies], self.units[copies]
        return snapshots

    def restore(self, snapshots: NDArray[Any]) -> Frame:
        is_ours = getattr(snapshots, "dtype", None) == self._snapshot
        if not (is_ours and (snapshots["scenario"] == self._checksum).all()):
            raise MarlkitError("This snapshot is of another environment.")
        self._allocate(len(snapshots))
        self.battles[:], self.units[:] = snapshots["battle"], snapshots["units"]
        return self.run(kernel.SHOW, np.arange(len(snapshots)))

    def render(self, copy: int) -> NDArray[np.uint8]:
        return draw(self.units[copy], self.terrain, list(self.scenario.kinds))

    def _sides(self) -> tuple[Side, Side]:
        layout, allies = self.layout, int(self.layout["allies"])
        types = list(self.scenario.kinds)[: layout["type_bits"]]
        enemy_types = list(self.scenario.plan.enemy_types or types)[: layout["type_bits"]]
        return (
            Side(allies, bool(layout["ally_shields"]), types),
            Side(len(self._roster) - allies, bool(layout["enemy_shields"]), enemy_types),
        )

    def _allocate(self, copies: int) -> None:
        self.units: Units = np.zeros((copies, len(self._roster)), UNIT)
        self.battles: NDArray[Any] = np.zeros(copies, BATTLE)
