"""Environment seeds, in a separate range for each use."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

RANGE_SIZE = 1 << 29
"""Four ranges fit a signed 32-bit integer, which is all that many environments accept."""


class SeedRange(IntEnum):
    """A score is unbiased only on seeds that neither trained nor selected the policy."""

    EVALUATION = 0
    """`evaluate`, `attack` and reports. It contains the small seeds that users type."""
    CERTIFICATION = 1
    """Apart from evaluation, since users select the policy to certify by its evaluation."""
    VALIDATION = 2
    """Selection of a checkpoint, a tier or a student during a run."""
    TRAINING = 3
    """Episodes that a learner may see, including recorded datasets."""

    def draw_seeds(self, rng: np.random.Generator, count: int) -> NDArray[np.int64]:
        """Draw `count` independent uniform seeds of this range from `rng`."""
        return self * RANGE_SIZE + rng.integers(RANGE_SIZE, size=count)

    def derive_seeds(self, seed: int, count: int) -> NDArray[np.int64]:
        """Derive `count` seeds of this range from `seed`. A larger `count` extends the sequence.

        Evaluation starts with `seed` itself (modulo `RANGE_SIZE`), so that its first episode is
        the one that `certify(env, seed)` covers.
        """
        # Not the stream of `seed` alone: datasets of format version 1 may hold those seeds.
        seeds = self.draw_seeds(np.random.default_rng([seed, RANGE_SIZE + self]), count)
        if self is SeedRange.EVALUATION:
            seeds[:1] = seed % RANGE_SIZE
        return seeds
