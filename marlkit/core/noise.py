"""Gaussian noise on what actors read."""

from collections.abc import Sequence
from math import frexp, ldexp, prod

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from marlkit.core.normals import standard_normal
from marlkit.core.observation import Observation, repeat_rows, without_repeats
from marlkit.core.spec import TeamSpec

GRID_BITS = 8
"""A grid has between 2**8 and 2**9 cells for each sigma."""

# glibc hands freed memory back to the system, at a page fault for every 4 kB, until it has seen a
# larger block freed (mallopt(3), "dynamic mmap threshold"). This saves a quarter of a certificate.
np.empty(30 << 20, np.uint8)


def normal_tensor(shape: Sequence[int], rng: np.random.Generator, device: torch.device) -> Tensor:
    """Standard normal numbers, drawn where they are needed."""
    if device.type == "cpu":
        return torch.from_numpy(standard_normal(prod(shape), rng).reshape(shape))
    # Unlike the CPU's, a GPU's generator keeps all 64 bits of a seed.
    generator = torch.Generator(device).manual_seed(int(rng.bit_generator.random_raw()))
    return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)


def compute_grid_spacing(sigma: float) -> float:
    """The power of two to which smoothing rounds its noisy inputs.

    Float32 noise takes discrete values, so the low-order bits of a sum reveal the clean input.
    A cell of this grid holds thousands of those values. Rounding to it is a fixed function of
    the noisy input, so it costs no radius.
    """
    return ldexp(1, frexp(sigma)[1] - 1 - GRID_BITS)


def add_noise(
    observation: Observation,
    spec: TeamSpec,
    sigma: ArrayLike,
    rng: np.random.Generator,
    copies: int = 1,
    *,
    same_in_rows: bool = False,
    same_on_state: bool = False,
    grid_spacing: float | None = None,
) -> Observation:
    """Noisy `copies` of B rows, in the order of `repeat_rows`. `sigma` is a number, or `[B,T,N]`.

    Padding and absent agents get no noise: an attacker cannot reach them either. It is all
    independent, unless one copy's B rows, or the agents' views of the state, are to get the same.
    With `grid_spacing`, a power of two, noisy values are rounded to its multiples.
    """
    present = without_repeats(observation.present)
    scale = present[..., None] * observation.features.new_tensor(np.asarray(sigma)[..., None])
    rows, steps, agents = observation.present.shape

    def noisy(clean: Tensor, gain: Tensor, draws: int) -> Tensor:
        shape = (copies, 1 if same_in_rows else rows, steps, draws, clean.shape[-1])
        noise = normal_tensor(shape, rng, clean.device)
        out = noise if shape[1:] == clean.shape else None
        if grid_spacing is None:
            return torch.addcmul(clean, noise, gain, out=out).flatten(0, 1)
        cells = torch.addcmul(clean / grid_spacing, noise, gain / grid_spacing, out=out)
        return cells.round_().mul_(grid_spacing).flatten(0, 1)

    features = noisy(observation.features, scale * scale.new_tensor(spec.is_real_feature), agents)
    state = observation.state
    if state is not None:
        state = noisy(state, scale, 1 if same_on_state else agents)
    trusted = {
        name: repeat_rows(field, copies)
        for name, field in vars(observation).items()
        if name not in ("features", "state")
    }
    return Observation(features=features, state=state, **trusted)
