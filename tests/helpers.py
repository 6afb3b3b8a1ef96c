"""Environments and policies that several test files use."""

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marlkit

ALGORITHMS = ["vdn", "qmix", "mappo", "madt"]
NETS = ["mlp", "gru", "transformer"]


class Scripted(ParallelEnv):
    """Shows `see(agent, step)` to each agent during its lifetime, and checks every action."""

    def __init__(
        self,
        lifetimes=None,
        observed=None,
        chosen=None,
        see=None,
        mask=None,
        reward=lambda agent, step, action: 1.0,
        limit=None,
        **metadata,
    ):
        self.lifetimes = lifetimes or {"a": (0, 3), "b": (0, 3)}
        self.possible_agents = list(self.lifetimes)
        box = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_spaces = dict.fromkeys(self.lifetimes, box) | (observed or {})
        self.action_spaces = dict.fromkeys(self.lifetimes, spaces.Discrete(2)) | (chosen or {})
        self.see = see or (lambda agent, step: self.observation_spaces[agent].sample())
        self.mask, self.reward, self.limit, self.metadata = mask, reward, limit, metadata
        self.closed = False

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.steps, self.rng = 0, np.random.default_rng(seed)
        for space in self.observation_spaces.values():
            space.seed(seed)
        self.agents = self._alive()
        return self._show(self.agents)

    def step(self, actions):
        for agent in self.agents:
            space, mask = self.action_spaces[agent], self.infos[agent].get("action_mask")
            assert space.contains(actions[agent])
            assert mask is None or not mask.any() or mask[actions[agent] - space.start]
        self.steps += 1
        alive = self._alive()
        involved = list(dict.fromkeys(self.agents + alive))
        rewards = {a: self.reward(a, self.steps, actions.get(a)) for a in involved}
        terminations = {a: a not in alive for a in involved}
        truncations = {a: a in alive and self.steps == self.limit for a in involved}
        self.agents = [] if self.steps == self.limit else alive
        observations, infos = self._show(involved)
        return observations, rewards, terminations, truncations, infos

    def close(self):
        self.closed = True

    def _alive(self):
        return [a for a, (born, dies) in self.lifetimes.items() if born <= self.steps < dies]

    def _show(self, agents):
        self.infos = {a: {"action_mask": self.mask(self, a)} if self.mask else {} for a in agents}
        return {agent: self.see(agent, self.steps) for agent in agents}, self.infos


def indifferent(actions):
    """A plain policy. With `epsilon=1`, `collect` makes it play at random."""
    return lambda features: torch.zeros(len(features), actions)


def batch_of(episodes, reads_state=False):
    return marlkit.Batch.pad(list(episodes), reads_state=reads_state)


def play(env, step, seed=0):
    """Play an episode as a user would, with `step(observations, memory, ...)`, such as `act`."""
    observations, infos = env.reset(seed=seed)
    memory, rewards, total, played = None, None, 0.0, []
    while env.agents:
        live = {agent: observations[agent] for agent in env.agents}
        actions, memory = step(live, memory, infos=infos, state=env.state(), reward=rewards)
        observations, rewards, _, _, infos = env.step(actions)
        total += sum(rewards.values())
        played.append(actions)
    return total, played


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
