"""The state that `reset(seed)` does not determine, and the check that no episode depends on it.

A search starts from one reset, so it would treat that state as constant. Random play cannot show
that it is harmless, since it may matter only deep in the tree. So the states after independent
resets are compared, and whatever differs is tainted while the search runs.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np

from marlkit.core.env import Frame, SnapshotError, TeamEnv
from marlkit.envs.copies import PettingZooCopies
from marlkit.envs.keepers import describe_outside_change
from marlkit.envs.outside import OutsideState, count_entropy_reads, global_generators
from marlkit.envs.pickling import GLOBAL_GENERATORS, StateReader
from marlkit.envs.snapshots import MAX_STEPS, play_random_steps
from marlkit.envs.state_graph import Location, StateGraph, advance_generator
from marlkit.envs.taint import Taint

OpenInstance = Callable[[], AbstractContextManager[tuple[TeamEnv, Any]]]
"""Opens the environment again: a new instance, unless the user passed an instance."""

MIN_REPEATS = 2
SAMPLING_LIMITS = {False: (8, 0.1), True: (200, 1.0)}
"""The repeats and seconds for comparing resets, and again for instances, by whether they draw
from the system's entropy or a global generator. A draw may have few outcomes, or a rare one."""


class UnseededState:
    """The locations in an environment whose values after `reset(seed)` have been seen to vary."""

    def __init__(self, team: TeamEnv, seed: int) -> None:
        """`team` has passed `verify_snapshots`."""
        self._team, self._seed, self._reader = team, seed, StateReader()
        self._locations: dict[Location, None] = {}
        self._latest = self._capture_reset(team)
        self._outside = OutsideState(_get_root(team))
        self._expected_outside: StateGraph | None = None

    def probe(self, horizon: int, open_instance: OpenInstance | None, stack: ExitStack) -> None:
        """Compare the states after many resets, and those of new instances, which `stack` closes.

        Raises:
            SnapshotError: Class attributes, globals or closures differ between the resets.
        """
        team, length, rng = self._team, min(horizon, MAX_STEPS), np.random.default_rng(0)
        if open_instance is not None:
            self._compare_instances(lambda: stack.enter_context(open_instance())[0], length)
        for seed in (self._seed ^ 1, self._seed):
            play_random_steps(team, seed, length, rng)
            self.compare_reset()
        # Only now, since constructors and first uses may fill registries and caches.
        self._expected_outside = self._capture_outside()
        shared_ids = {*self._expected_outside.nodes, *map(id, GLOBAL_GENERATORS)}
        # A generator that no probe drew from looks as if the seed had set it.
        for node in StateGraph(_get_root(team), self._reader).list_generators():
            if id(node.value) not in shared_ids:
                advance_generator(node.value)
        _repeat_sampling(self.compare_reset)

    def compare_reset(self) -> bool:
        """Reset the environment, and return whether its state differs at any new location."""
        known_count, previous = len(self._locations), self._latest
        self._latest = self._capture_reset(self._team)
        self._locations |= dict.fromkeys(self._latest.find_differences(previous))
        self._check_outside()
        return len(self._locations) > known_count

    @contextmanager
    def forbid_use(self) -> Iterator[Callable[[], Frame]]:
        """Taint the locations for the body, and yield the function that it must reset with.

        Raises:
            SnapshotError: A reset or a step used a tainted value.
        """
        team = self._team
        taint = Taint(_get_root(team), self._locations)
        keeper = team.keeper if isinstance(team, PettingZooCopies) else None

        def reset() -> Frame:
            frame = team.reset(np.array([self._seed]))
            taint.apply()
            return frame

        try:
            taint.apply()
            if keeper:
                keeper.taint = taint
            yield reset
        except Exception:
            if not taint.uses:
                raise
        finally:
            taint.remove(self._reader)
            if keeper:
                keeper.taint = None
        if taint.uses:
            raise SnapshotError(
                f"The environment uses `env{''.join(map(str, taint.uses[0]))}`, which reset(seed) "
                "does not set: it differs between resets or instances with the same seed. Set it "
                "in reset(), from the seed"
            )

    def _compare_instances(self, create_instance: Callable[[], TeamEnv], length: int) -> None:
        # A value may be drawn once, in an instance's first episode.
        used, other_seed = create_instance(), self._seed ^ 1 or 2
        states = []
        if isinstance(used, PettingZooCopies) and used.max_copies > 1:
            # Opening has reset the first copy with seed 0, in this instance as in the searched one.
            for seed in (other_seed, self._seed):
                used.reset(np.full(2, seed))
            states.append(StateGraph(used.envs[1], self._reader))
        play_random_steps(used, other_seed, length, np.random.default_rng(1))
        for state in (*states, self._capture_reset(used)):
            # Either may have cache entries that the other lacks.
            reverse = set(state.find_differences(self._latest))
            differences = self._latest.find_differences(state)
            self._locations |= dict.fromkeys(each for each in differences if each in reverse)
        previous = self._latest

        def compare_instance() -> None:
            nonlocal previous
            state = self._capture_reset(create_instance())
            self._locations |= dict.fromkeys(previous.find_differences(state))
            previous = state

        _repeat_sampling(compare_instance)

    def _capture_reset(self, team: TeamEnv) -> StateGraph:
        # A TeamEnv may preallocate its copies, and leave the rows of unused ones unchanged.
        copy_count = 1 if isinstance(team, PettingZooCopies) else team.max_copies
        team.reset(np.full(copy_count, self._seed))
        return StateGraph(_get_root(team), self._reader)

    def _capture_outside(self) -> StateGraph:
        return StateGraph([self._outside.values()], self._reader)

    def _check_outside(self) -> None:
        if self._expected_outside is None:
            return
        graphs = self._expected_outside, self._capture_outside()
        expected, actual = ([node.summary for node in graph.list_generators()] for graph in graphs)
        if expected != actual:
            raise SnapshotError(
                "The environment draws from a generator in a class attribute, a global or a "
                "closure, which reset(seed) does not set"
            )
        is_exempt = getattr(_get_root(self._team), "metadata", {}).get("snapshots") == "replay"
        if not is_exempt and list(graphs[1].find_differences(graphs[0])):
            raise describe_outside_change()


def _get_root(team: TeamEnv) -> Any:
    return team.envs[0] if isinstance(team, PettingZooCopies) else team


def _repeat_sampling(compare: Callable[[], object]) -> None:
    start_time, before = time.perf_counter(), (count_entropy_reads(), global_generators())
    for _ in range(MIN_REPEATS):
        compare()
    max_repeats, timeout = SAMPLING_LIMITS[(count_entropy_reads(), global_generators()) != before]
    for _ in range(max_repeats - MIN_REPEATS):
        if time.perf_counter() - start_time > timeout:
            return
        compare()
