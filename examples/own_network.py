"""Certify a network of your own, step by step, inside your own loop."""

import torch

import marlkit
from marlkit import SmoothedPolicy

# Push the cart the way that the pole is falling. Any module or function from features to scores
# will do.
network = torch.nn.Linear(4, 2, bias=False).requires_grad_(False)
network.weight[:] = torch.tensor([[0.0, 0, -1, -1], [0, 0, 1, 1]])

smoothed = SmoothedPolicy(network, sigma=0.1)
env = marlkit.make_env("gymnasium/CartPole-v1", max_episode_steps=10)
observations, infos = env.reset(seed=0)
memory = None
while env.agents:
    step = smoothed.certify_step(observations, memory, infos)
    print(f"Step {step.step}: {step.actions}, radius {step.radius:.3f}")
    memory = step.memory
    observations, _, _, _, infos = env.step(step.actions)
print(step.statement)
