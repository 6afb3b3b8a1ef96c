"""SMAC's interface and its traps, over recorded battles of marines.

The environment variable RECORDING names the file. A game replays it from the episode whose number
is the seed, whatever legal actions it is given.
"""

import functools
import os
from pathlib import Path

import h5py
import numpy as np

from processes import start_game

faults = []
"""What the next resets do in place of their work: raise an error, or break down if None."""


@functools.cache
def read(path):
    with h5py.File(path) as file:
        return {name: array[:] for name, array in file.items()}


class StarCraft2Env:
    def __init__(self, map_name="8m", seed=None, continuing_episode=False, difficulty="7"):
        self.fields = read(os.environ["RECORDING"])
        self.episodes, rows, self.n_agents, self.n_actions = self.fields["avail_actions"].shape
        self.episode_limit, self.continuing_episode = rows - 1, continuing_episode
        self.n_enemies, self.map_type = self.n_actions - 6, "marines"
        self.shield_bits_ally = self.shield_bits_enemy = self.unit_type_bits = 0
        self._seed, self.difficulty = seed, difficulty
        self.ended = self.force_restarts = self.inflation = 0
        self.process, self.next = None, seed or 0

    def get_env_info(self):
        return {
            "state_shape": self.fields["state"].shape[-1],
            "obs_shape": self.fields["obs"].shape[-1],
            "n_actions": self.n_actions,
            "n_agents": self.n_agents,
            "episode_limit": self.episode_limit,
        }

    def seed(self):
        return self._seed

    def reset(self):
        if not self.ended:
            # Any game that was running is forgotten.
            self.process = start_game(Path(os.environ["RECORDING"]).with_name("lock"))
            self.inflation += 1
        if faults:
            if error := faults.pop(0):
                raise error
            self.full_restart()
            if not self.ended:
                raise KeyError(0)
        else:
            self.episode = {k: v[self.next % self.episodes] for k, v in self.fields.items()}
            self.row, self.next = 0, self.next + 1
        return self.get_obs(), self.get_state()

    def full_restart(self):
        self.close()
        self.process = start_game(Path(os.environ["RECORDING"]).with_name("lock"))
        self.force_restarts += 1

    def step(self, actions):
        assert all(mask[a] for mask, a in zip(self.get_avail_actions(), actions, strict=True))
        self.actions, row = actions, self.row + 1
        allies, enemies = np.split(self.episode["state"][row], [4 * self.n_agents])
        dead_allies = int((allies[::4] == 0).sum())
        dead_enemies = int((enemies[::3][: self.n_actions - 6] == 0).sum())
        lost, beaten = dead_allies == self.n_agents, dead_enemies == self.n_actions - 6
        over = row == self.episode["filled"].sum() - 1
        if over and not (lost or beaten or row == self.episode_limit):
            self.full_restart()
            return 0, True, {}
        info = {"battle_won": beaten and not lost}
        info |= {"dead_allies": dead_allies, "dead_enemies": dead_enemies}
        if over and not (lost or beaten) and self.continuing_episode:
            info["episode_limit"] = True
        self.row, self.ended = row, self.ended + over
        return float(self.episode["reward"][row - 1, 0]) / self.inflation, bool(over), info

    def get_obs(self):
        return list(self.episode["obs"][self.row])

    def get_state(self):
        return self.episode["state"][self.row]

    def get_avail_actions(self):
        return self.episode["avail_actions"][self.row].tolist()

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
