import functools
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import marlkit

# The tests run in one process for each core, and so do the programs that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def trained():
    """A policy after a few updates, made once for each set of arguments. Do not change it."""

    @functools.cache
    def train(algorithm, env="Switch2-v0", **options):
        return marlkit.train(algorithm, env, steps=400, round_steps=200, **options)

    return train


@pytest.fixture(scope="session")
def smac_data():
    """The folder of real StarCraft II recordings and policies, which the repository lacks."""
    if "MARLKIT_DATA" not in os.environ:
        pytest.skip("needs the SMAC reference data: set MARLKIT_DATA to the folder above smac/")
    return Path(os.environ["MARLKIT_DATA"]) / "smac"
