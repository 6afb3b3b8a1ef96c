"""An environment with a process of its own, which fails on request."""

import os
import signal
import time
import warnings

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from processes import start_game


class PickyError(Exception):
    """Its arguments do not survive pickling."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Game(ParallelEnv):
    """Its episodes depend on the seed, the actions, and how often this copy has been reset."""

    def __init__(self, folder, fault=None, **metadata):
        self.folder, self.fault, self.metadata = folder, fault, metadata
        self.possible_agents, self.resets, self.process = ["a"], 0, None

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        # The process inherits the worker's pipes, as one started by os.system would.
        self.process = self.process or start_game(self.folder / "lock", close_fds=False)
        self.agents, self.rng, self.resets = ["a"], np.random.default_rng(seed), self.resets + 1
        return {"a": [self.rng.random(), self.resets]}, {"a": {}}

    def step(self, actions):
        (self.folder / f"stepped-{os.getpid()}").touch()
        reward = self._fail() or self.rng.random() + actions["a"]
        over = self.rng.random() < 0.3
        self.agents = [] if over else ["a"]
        infos = {"a": {"won": reward > 1}}
        return {"a": [reward, self.resets]}, {"a": reward}, {"a": over}, {"a": False}, infos

    def close(self):
        if self.fault == "never closes" and any(self.folder.glob(f"stepped-{os.getpid()}")):
            time.sleep(600)
        if self.process:
            self.process.kill()
            self.process.wait()
            (self.folder / f"closed-{os.getpid()}").touch()

    def _fail(self):
        match self.fault:
            case "raises":
                raise ZeroDivisionError("the game's own words")
            case "raises a picky error":
                raise PickyError(1, 2)
            case "gives NaN":
                return np.nan
            case "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hangs":
                time.sleep(600)
            case "talks":
                print("chatter")
                warnings.warn("mind the gap", FutureWarning, stacklevel=1)
        return None
