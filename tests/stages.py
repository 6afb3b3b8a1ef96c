"""Every way to learn behind one call, at a size that takes a moment."""

import torch

import marlkit
from helpers import ALGORITHMS
from marlkit.core.algorithm import find_algorithm
from marlkit.core.options import option_names
from marlkit.testing.random_play import IndifferentPolicy

OFFLINE = ["bc", "bcq", "cql", "icq", "madt offline"]
LEARNERS = [*ALGORITHMS, *OFFLINE]
SMALL = {"steps": 24, "round_steps": 100, "updates": 3, "batch_steps": 128, "width": 16}
SMALL |= {"epochs": 1, "minibatches": 2}


def recorded(env, episodes=6):
    return marlkit.collect(IndifferentPolicy(), env, episodes, epsilon=1)


def learn(learner, env, data=None, **options):
    """It takes those of `options` that it has. Offline, it learns `data`, or else random play."""
    name = learner.removesuffix(" offline")
    kind = find_algorithm(name)
    config = (kind.Pretraining or kind).Config if learner in OFFLINE else kind.Config
    known = option_names(config, kind.Policy.Config)
    options = {key: value for key, value in (SMALL | options).items() if key in known}
    if learner in OFFLINE:
        return marlkit.pretrain(name, recorded(env) if data is None else data, **options)
    return marlkit.train(name, env, **options)


def is_finite(policy):
    return all(torch.isfinite(weight).all() for weight in policy.parameters())
