"""BenchMARL on mpe2's simple_spread. `against_benchmarl.py` runs this in BenchMARL's environment.

It reads a job as JSON from standard input, and prints a line "round JSON" after each round of
learning. The clock starts once the experiment is built, and stands still during evaluations.
"""

import json
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace

import mpe2  # noqa: F401 (it registers its environments)
import numpy as np
import pettingzoo
import torch
from benchmarl.algorithms import MappoConfig, QmixConfig
from benchmarl.environments.pettingzoo.common import PettingZooClass
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from tensordict import TensorDict
from torchrl.envs import ExplorationType, PettingZooWrapper, set_exploration_type

ALGORITHMS = {"mappo": MappoConfig, "qmix": QmixConfig}
QUIET = {"evaluation": False, "render": False, "loggers": [], "create_json": False}


def spread():
    return pettingzoo.make("parallel", "mpe/simple_spread-v4")


class Spread(PettingZooClass):
    """BenchMARL's own task looks for simple_spread in PettingZoo, which no longer holds it."""

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        settings = {"return_state": True, "categorical_actions": True}
        return lambda: PettingZooWrapper(spread(), seed=seed, device=device, **settings)

    def supports_continuous_actions(self):
        return False


@torch.no_grad()
@set_exploration_type(ExplorationType.DETERMINISTIC)
def greedy_returns(policy, envs, seeds):
    """Summed over the agents. BenchMARL's own evaluation would take ten times as long."""
    seen = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    agents, returns = envs[0].possible_agents, np.zeros(len(envs))
    while envs[0].agents:
        features = torch.from_numpy(np.array([[each[agent] for agent in agents] for each in seen]))
        group = TensorDict({"observation": features}, features.shape[:2])
        chosen = policy(TensorDict({"agent": group}, len(envs)))["agent", "action"].tolist()
        for copy, (env, actions) in enumerate(zip(envs, chosen, strict=True)):
            seen[copy], rewards, *_ = env.step(dict(zip(agents, actions, strict=True)))
            returns[copy] += sum(rewards.values())
    return returns.tolist()


class FinishedError(Exception):
    pass


class Reporter(Callback):
    def __init__(self, job):
        super().__init__()
        self.job, self.envs = job, []
        self.rounds = self.updates = self.learned = self.seconds = 0

    def start(self):
        self.envs = [spread() for _ in self.job["evaluation_seeds"]]
        self.resumed = time.perf_counter()

    def on_train_step(self, batch, group):
        self.updates, self.learned = self.updates + 1, self.learned + batch.numel()

    def on_train_end(self, training_td, group):
        self.seconds += time.perf_counter() - self.resumed
        self.rounds += 1
        job, experiment = self.job, self.experiment
        optimisers = experiment.optimizers[group].values()
        weights = [weight for each in optimisers for weight in each.param_groups[0]["params"]]
        row = {
            "totals": [self.seconds, experiment.total_frames, self.updates, self.learned],
            "weights": sum(weight.numel() for weight in weights if weight.requires_grad),
        }
        if self.envs:
            row["returns"] = greedy_returns(experiment.policy, self.envs, job["evaluation_seeds"])
        print("round", json.dumps(row), flush=True)
        if self.rounds >= job["rounds"] or self.seconds >= job["seconds"]:
            raise FinishedError
        self.resumed = time.perf_counter()


def run(job):
    torch.set_num_threads(job["threads"])
    torch.distributions.Distribution.set_default_validate_args(False)
    reporter = Reporter(job)
    with tempfile.TemporaryDirectory() as folder, suppress(FinishedError):
        changes = QUIET | {"save_folder": folder} | job["changes"]
        experiment = Experiment(
            task=Spread("SIMPLE_SPREAD", {"max_cycles": spread().unwrapped.max_cycles}),
            algorithm_config=ALGORITHMS[job["algorithm"]].get_from_yaml(),
            model_config=MlpConfig.get_from_yaml(),
            seed=job["seed"],
            config=replace(ExperimentConfig.get_from_yaml(), **changes),
            callbacks=[reporter],
        )
        reporter.start()
        experiment.run()


if __name__ == "__main__":
    run(json.load(sys.stdin))
