"""Many copies of an environment, as arrays."""

import math
import pickle
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from marlkit.core.errors import MarlkitError
from marlkit.core.spec import TeamSpec

NO_ACTION = -1
"""Stands for the action of an absent agent, and for the one before an episode's first."""

UNDECIDED = -1
"""Stands in `won` where the environment does not say who won."""

ABORTED = -2
"""Stands in a frame's `won` where the environment broke down, so the last step was not played."""


FIRST_COPY = np.zeros(1, np.int64)
"""`copies`, where there is only one."""


class SnapshotError(MarlkitError):
    """There are no snapshots, or they are not exact. Its argument is the cause."""

    def __str__(self) -> str:
        return f"{self.args[0]}. certify_expected_return needs no snapshots."


@dataclass(frozen=True)
class Frame:
    """What B copies show after a reset or a step. The arrays belong to the caller."""

    features: NDArray[np.float32]
    """[B,N,O]"""
    masks: NDArray[np.bool_]
    """[B,N,A]. An agent without a legal action is absent. A time-out makes nobody absent."""
    states: NDArray[np.float32]
    """[B,S]"""
    rewards: NDArray[np.float64]
    """[B,N], shares that add up to the team's reward."""
    terminated: NDArray[np.bool_]
    """[B]: the episode is over, and nothing more could have been earned."""
    truncated: NDArray[np.bool_]
    """[B]: the episode was cut short by a time limit."""
    won: NDArray[np.int8]
    """[B]: 1, 0, UNDECIDED or ABORTED."""

    @classmethod
    def blank(cls, spec: TeamSpec, copies: int) -> "Frame":
        return cls(
            features=np.zeros((copies, spec.size, spec.features), np.float32),
            masks=np.zeros((copies, spec.size, spec.actions), np.bool_),
            states=np.zeros((copies, spec.state_size), np.float32),
            rewards=np.zeros((copies, spec.size)),
            terminated=np.zeros(copies, np.bool_),
            truncated=np.zeros(copies, np.bool_),
            won=np.full(copies, UNDECIDED, np.int8),
        )

    def select(self, rows: NDArray[Any]) -> "Frame":
        return Frame(**{name: array[rows] for name, array in vars(self).items()})


def breaks_floor(reward: float, least_reward: float | None) -> bool:
    """By more than the rounding in a sum of the agents' rewards."""
    return (
        least_reward is not None
        and reward < least_reward
        and not math.isclose(reward, least_reward)
    )


def check_floor(reward: float, least_reward: float | None, step: int) -> None:
    if breaks_floor(reward, least_reward):
        raise MarlkitError(
            f"The team earned {reward} at step {step}, below the declared least_reward of "
            f"{least_reward}. Correct that."
        )


class TeamEnv(ABC):
    """Copies of one environment. `reset` says how many; each then runs to its own end."""

    spec: TeamSpec
    max_copies: int = 256
    processes: int = 0
    """How many other processes step the copies, and need cores to do so."""
    least_reward: float | None = None
    """No step earns the team less, if this is declared. Certified returns rest on it."""
    enforces_horizon: bool = True
    """Whether no episode can outlast `spec.horizon`, if there is one."""
    is_seedable: bool = True
    """False if `reset` cannot pass its seeds on, so that they do not determine the episodes."""
    snapshot_obstacle: str | None = None
    """Why there can be no snapshots, if that is known without playing."""

    @abstractmethod
    def reset(self, seeds: NDArray[np.int64]) -> Frame:
        """Start copies 0 to B−1, one for each of `seeds [B]`."""

    @abstractmethod
    def step(self, actions: NDArray[np.int64], copies: NDArray[np.int64]) -> Frame:
        """Play `actions [B,N]` in the unfinished copies numbered `copies [B]`."""

    def info(self, copy: int) -> dict[str, Any]:
        """What PettingZoo's `info` says of one copy, besides the mask and who won."""
        return {}

    def snapshot(self, copies: NDArray[np.int64]) -> NDArray[Any]:
        """All that decides the future of each of `copies [B]`, random generator included."""
        raise self.no_snapshots()

    def restore(self, snapshots: NDArray[Any]) -> Frame:
        """Like `reset`, but go on from `snapshots [B]`."""
        raise self.no_snapshots()

    def no_snapshots(self) -> SnapshotError:
        return SnapshotError(self.snapshot_obstacle or f"{type(self).__name__} has no snapshots")

    def snapshot_keys(self, snapshots: NDArray[Any]) -> list[bytes]:
        """One key for each of `snapshots [B]`, about as long as it. Equal keys, equal futures."""
        if snapshots.dtype.hasobject:
            return [pickle.dumps(snapshot) for snapshot in snapshots]
        # The padding in an aligned record holds whatever was in that memory before.
        packed = np.ascontiguousarray(repack_fields(snapshots, recurse=True))
        data, size = packed.tobytes(), packed[:1].nbytes
        return [data[row * size : (row + 1) * size] for row in range(len(packed))]

    def render(self, copy: int) -> NDArray[np.uint8]:
        """A picture `[height,width,3]` of one copy."""
        raise MarlkitError(f"{type(self).__name__} cannot be rendered.")

    def close(self) -> None:
        """Release what the copies hold."""
