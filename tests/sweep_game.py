"""A small game that kills its process in the middle of a training, once, on request."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from marlkit.testing import CoordinationProbe

GRID = {"steps": 600, "round_steps": 100, "net": "mlp", "checkpoint_seconds": 0}
NAME = "sweep_game:Fragile"


class Fragile(CoordinationProbe):
    steps_here = 0

    def step(self, actions):
        Fragile.steps_here += 1
        if Fragile.steps_here == 400:
            with suppress(FileNotFoundError):
                Path("kill").rename("killed")
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(actions)
