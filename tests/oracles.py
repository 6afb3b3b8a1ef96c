"""Policies and games whose true radii and least returns are known."""

import functools
from itertools import product

import numpy as np
import torch
from scipy.special import ndtr, ndtri

import marlkit
from marlkit import AgentSpec, Frame, Part, TeamSpec


def sign(features):
    return torch.stack([-features[..., 0], features[..., 0]], -1)


class RunningSum(marlkit.Policy):
    """Plays the sign of the sum of the last `steps` observations."""

    def __init__(self, steps, declared):
        agent = marlkit.AgentSpec("a", (marlkit.Part((2,)),), 2)
        super().__init__(marlkit.TeamSpec((agent,), state_size=2))
        self.steps, self.declared = steps, declared

    @property
    def window(self):
        return self.declared

    def initial_memory(self, episodes, agents):
        return (torch.zeros(episodes, agents, self.steps),)

    def forward(self, observation, memory):
        (recent,), scores = memory, []
        for features in observation.features.unbind(1):
            recent = torch.cat([recent[..., 1:], features[..., :1]], -1)
            scores.append(sign(recent.sum(-1, keepdim=True)))
        return torch.stack(scores, 1), (recent,)


def third_action(features):
    """From the origin, action 2 can win from 0.156927 on, at σ = 0.1."""
    x, y = features.T
    return torch.stack([(y < 0) * 1.0, (y >= 0) * 1.0, (x > 0.2) * 2.0], -1)


EDGE = 0.12


def thirds(features):
    """Action 0 below −EDGE, action 2 above EDGE, and action 1 between."""
    x = features[..., 0]
    return torch.stack([-x - EDGE, 0 * x, x - EDGE], -1)


def forced_from_thirds(x, radius, sigma):
    """The actions that the ideal smoothing of `thirds` takes within `radius` of x."""
    return set(_chances(x + np.linspace(-radius, radius, 201), sigma).argmax(0).tolist())


def opened_in_thirds(x, radius, sigma):
    """The actions whose thresholds are within `radius`, given their exact probabilities."""
    margins = ndtri(_chances(x, sigma))
    return np.flatnonzero(sigma / 2 * (margins.max() - margins) <= radius).tolist()


def _chances(x, sigma):
    below, above = ndtr((-EDGE - x) / sigma), ndtr((x - EDGE) / sigma)
    return np.array([below, 1 - below - above, above])


class Game(marlkit.TeamEnv):
    """Tables by state: `seen [S,N,2]`, and `rewards` and `leads_to` `[S,A,...,A]`; −1 ends it."""

    max_copies = 7

    def __init__(self, seen, rewards, leads_to, horizon, least_reward=None):
        self.seen, self.rewards, self.leads_to = map(np.array, (seen, rewards, leads_to))
        names = "abc"[: self.seen.shape[1]]
        agents = tuple(AgentSpec(name, (Part((2,)),), self.rewards.shape[1]) for name in names)
        self.spec, self.least_reward = TeamSpec(agents, 2, horizon), least_reward

    def reset(self, seeds):
        return self.restore(np.zeros((len(seeds), 2), np.int64))

    def restore(self, snapshots):
        self.places = snapshots.copy()
        return self._show(np.arange(len(snapshots)))

    def snapshot(self, copies):
        return self.places[copies]

    def step(self, actions, copies):
        chosen = self.places[copies, 0], *actions.T
        self.places[copies] = np.stack([self.leads_to[chosen], self.places[copies, 1] + 1], 1)
        frame = self._show(copies)
        frame.rewards[:, 0] = self.rewards[chosen]
        return frame

    def _show(self, copies):
        frame, (states, steps) = Frame.blank(self.spec, len(copies)), self.places[copies].T
        frame.features[:], frame.masks[:], frame.terminated[:] = self.seen[states], True, states < 0
        frame.truncated[:] = (steps >= self.spec.horizon) & (states >= 0)
        return frame

    def face(self):
        return marlkit.PettingZooFace(lambda: self, "game")

    def least_return(self, forced):
        """By brute force. `forced(history)` gives the actions open to an agent that has seen it."""

        @functools.cache
        def value(states):
            if states[-1] < 0 or len(states) > self.spec.horizon:
                return 0.0
            choices = map(forced, self.seen[list(states), :, 0].T)
            joints = ((states[-1], *joint) for joint in product(*choices))
            return min(self.rewards[j] + value((*states, int(self.leads_to[j]))) for j in joints)

        return value((0,))


def random_game(seed, agents=2, actions=3, states=5, horizon=4, declares_floor=True):
    rng, shape = np.random.default_rng(seed), (states, *[actions] * agents)
    seen = rng.normal(scale=0.2, size=(states, agents, 2))
    rewards, leads_to = rng.integers(-5, 6, shape) * 1.0, rng.integers(-1, states, shape)
    return Game(seen, rewards, leads_to, horizon, -5.0 if declares_floor else None)


def one_choice(seen, rewards):
    """One agent, and one step that pays `rewards` by action."""
    return Game([[seen]], [rewards], [[-1] * len(rewards)], 1)
