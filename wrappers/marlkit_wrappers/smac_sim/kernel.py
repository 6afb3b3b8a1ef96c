"""The compiled functions that work on a batch of battles."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from marlkit import MarlkitError
from marlkit_wrappers import randomness
from marlkit_wrappers.smac_sim.battle import begin, play
from marlkit_wrappers.smac_sim.crowd import CROWD
from marlkit_wrappers.smac_sim.observation import Flags, Floats, is_legal, observe, write_state
from marlkit_wrappers.smac_sim.records import LOOPS_PER_STEP, RUNNING, STOP, WON, Units
from marlkit_wrappers.smac_sim.terrain import Waypoints

BEGIN, PLAY, SHOW = range(3)
Indices = NDArray[np.int64]


def _kernels(sources: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Numba's cache watches this file and a function's closure, but not the files that it calls.

    So each kernel returns `sources`, a checksum of them all, which puts that in its closure.
    """

    @numba.njit(cache=True, nogil=True)
    def run(
        job: int,
        units: Units,
        battles: NDArray[Any],
        layouts: NDArray[Any],
        waypoints: Waypoints,
        roster: Units,
        copies: Indices,
        actions: Indices,
        features: Floats,
        masks: Flags,
        states: Floats,
        rewards: NDArray[np.float64],
        terminated: Flags,
        truncated: Flags,
        won: NDArray[np.int8],
        start: int,
        stop: int,
    ) -> int:
        """Do one of the jobs in `copies[start:stop]`, and fill their rows of a blank frame."""
        layout, crowds = layouts[0], np.empty(1, CROWD)
        for row in range(start, stop):
            army, battle = units[copies[row]], battles[copies[row]]
            if job == BEGIN:
                begin(army, battle, layout, waypoints, crowds[0], roster)
            elif job == PLAY:
                rewards[row, 0] = play(army, battle, layout, waypoints, crowds[0], actions[row])
            observe(army, layout, features[row], masks[row])
            write_state(army, layout, masks.shape[2], states[row])
            steps = battle.loop // LOOPS_PER_STEP
            terminated[row] = battle.outcome != RUNNING
            truncated[row] = battle.outcome == RUNNING and steps >= layout.limit
            if terminated[row] or truncated[row]:
                won[row] = battle.outcome == WON
        return sources

    @numba.njit(cache=True)
    def stop_illegal(
        units: Units, layouts: NDArray[Any], copies: Indices, actions: Indices
    ) -> tuple[int, int]:
        """Turn the illegal actions of the living into STOP. Give the last one's place, or −1."""
        last, seen = -1, np.zeros(len(units), np.bool_)
        for row, copy in enumerate(copies):
            if not 0 <= copy < len(units) or seen[copy]:
                raise MarlkitError("`copies` must name copies that were reset, and each only once.")
            army, seen[copy] = units[copy], True
            for agent, action in enumerate(actions[row]):
                if army[agent].health > 0 and not is_legal(army, layouts[0], agent, action):
                    actions[row, agent], last = STOP, row * actions.shape[1] + agent
        return last, sources

    return run, stop_illegal


_FILES = Path(randomness.__file__), *sorted(Path(__file__).parent.glob("*.py"))
run, stop_illegal = _kernels(zlib.crc32(b"".join(file.read_bytes() for file in _FILES)))
