"""JaxMARL's SMAX under random legal play. `simulator.py` runs this in JaxMARL's own environment.

For each line "MAP COPIES" on standard input, it prints a line "rate STEPS_PER_SECOND".
"""

import functools
import sys
import time

import jax
import jax.numpy as jnp
from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

SECONDS, STEPS = 1.0, 16


@functools.cache
def player(name, copies):
    """A compiled function that plays STEPS steps in each copy, and where it starts."""
    env = HeuristicEnemySMAX(scenario=map_name_to_scenario(name))

    def step(carry, key):
        # The observations and the state are carried, so that they are not compiled away.
        _, state = carry
        choosing, stepping = jax.random.split(key)
        legal = env.get_avail_actions(state)
        masks = jnp.stack([legal[agent] for agent in env.agents])
        chosen = (jax.random.uniform(choosing, masks.shape) + masks).argmax(-1)
        seen, state, *_ = env.step(stepping, state, dict(zip(env.agents, chosen, strict=True)))
        return (seen, state), None

    @jax.jit
    def play(carry, key):
        return jax.lax.scan(jax.vmap(step), carry, jax.random.split(key, (STEPS, copies)))[0]

    key = jax.random.key(0)
    start = jax.vmap(env.reset)(jax.random.split(key, copies))
    return play, jax.block_until_ready(play(play(start, key), key))


def rate(name, copies):
    play, carry = player(name, copies)
    began, rounds = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        carry = jax.block_until_ready(play(carry, jax.random.key(rounds)))
        rounds += 1
    return rounds * STEPS * copies / (time.perf_counter() - began)


if __name__ == "__main__":
    for line in sys.stdin:
        name, copies = line.split()
        print("rate", rate(name, int(copies)), flush=True)
