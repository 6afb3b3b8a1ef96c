"""Certified policy smoothing (Mu et al., 2023).

Trains teams, hardens them, and certifies and attacks both by the paper's method and by marlkit's.
Run it again to resume. See docs/papers.md.
"""

import json
import statistics
from dataclasses import dataclass, field, replace
from functools import cache

from papers import smoothing_tables
from papers.study import main

import marlkit
from marlkit import Job
from marlkit.experiments import recipes
from marlkit.experiments.axes import folder_name

GRID_WORLDS = ("Checkers-v0", "Switch4-v0", "TrafficJunction4-v0", "TrafficJunction10-v0")
CARTPOLE = "gymnasium/CartPole-v1"
"""The paper compares with CROP on one agent."""
PAPERS, OTHERS = ("vdn", "qmix"), ("mappo", "madt")
HARDENED_AT = {"Switch4-v0": 0.03, "smac-sim/3m": 0.15, "smac/3m": 0.15}
"""Elsewhere, 0.1. Switch's cells lie close together."""
ANY_LOSS = {"max_return_loss": 100}
"""The study reports what hardening costs, so it takes the first student, whatever that loses."""
LIGHT = {"smoothing": {"samples": 2000, "alpha": 0.01}, "attack_episodes": 1}
CAPS = {
    "TrafficJunction4-v0": LIGHT | {"harden": {"attempts": 1}},
    "TrafficJunction10-v0": LIGHT | {"harden": {"attempts": 1, "steps": 100_000, "updates": 500}},
}
"""With many agents and long episodes, these would take most of the time."""


@dataclass(frozen=True)
class Size:
    seeds: tuple = (0, 1, 2)
    envs: tuple = (*GRID_WORLDS, "SMAC/3m", CARTPOLE)
    """SMAC stands for the family that --game names."""
    only_papers_algorithms: tuple = GRID_WORLDS
    sigmas: tuple = (0.03, 0.06, 0.1)
    radii: tuple = (0.1, 0.5, 1)
    """In units of σ."""
    hardens_at_each_sigma: bool = False
    episodes: int = 100
    """For an evaluation. Ten times as many make a dataset, or bound a win rate."""
    train: dict = field(default_factory=dict)
    pretrain: dict = field(default_factory=lambda: {"updates": 500, "batch_steps": 512})
    harden: dict = field(default_factory=dict)
    smoothing: dict = field(default_factory=lambda: {"samples": 10_000, "alpha": 0.01})
    seconds: float = 3
    """For each search, ours and CROP's alike."""
    paper_seconds: float = 5
    """The paper's search says nothing until it has finished."""
    attack_episodes: int = 3
    caps: dict = field(default_factory=lambda: CAPS)
    """By environment, changes to the fields above."""


SIZES = {
    "quick": Size(
        seeds=(0,),
        envs=("Checkers-v0(max_steps=3)",),
        sigmas=(0.1,),
        radii=(0.5,),
        episodes=2,
        train={"steps": 60, "round_steps": 30},
        pretrain={"updates": 2, "batch_steps": 30},
        harden={"steps": 0, "updates": 2, "episodes": 2},
        smoothing={"samples": 200, "votes": 11},
        attack_episodes=1,
    ),
    "measured": Size(),
    "full": Size(
        seeds=(0, 1, 2, 3, 4),
        envs=(*GRID_WORLDS, "SMAC/3m", "SMAC/2s3z", CARTPOLE),
        only_papers_algorithms=(),
        radii=(0.1, 0.25, 0.5, 1, 2),
        hardens_at_each_sigma=True,
        seconds=600,
        paper_seconds=600,
        attack_episodes=20,
        caps={},
    ),
}


def imitate(folder, teacher, env, seed, episodes, **options):
    """MADT, pre-trained on the teacher's episodes."""
    data = marlkit.collect(marlkit.load_policy(teacher), env, 10 * episodes, seed)
    marlkit.pretrain("madt", data, seed=seed, out=folder, resume=True, **options)
    return recipes.evaluate(folder, env, seed, episodes)


def certify_steps(folder, **arguments):
    """With the means over the steps, since the least radius of an episode is often 0."""
    figures = recipes.certify(folder, **arguments)
    (certificate,) = json.loads((folder / "certificates.json").read_bytes())["certificates"]
    steps = certificate["steps"]
    agents = dict.fromkeys(agent for step in steps for agent in step["radii"])
    means = {
        "step": finite_mean(step["radius"] for step in steps),
        "weakest": finite_mean(min(map(float, step["radii"].values())) for step in steps),
        "agents": [finite_mean(step["radii"].get(a, "inf") for step in steps) for a in agents],
    }
    return figures | {f"mean_{name}": mean for name, mean in means.items()}


def finite_mean(radii):
    """An agent that has no choice has an infinite radius."""
    finite = [radius for radius in map(float, radii) if radius < float("inf")]
    return statistics.fmean(finite) if finite else None


def training(size, algorithm, env, seed):
    name = f"runs/{folder_name(env)}/{algorithm}/plain/seed-{seed}"
    shared = {"env": env, "seed": seed, "episodes": size.episodes}
    if algorithm == "madt":
        clock = {"position": "none"} if env.startswith("smac") else {}
        teacher = training(size, "mappo", env, seed)
        return Job(name, imitate, teacher=teacher, **shared, **size.pretrain, **clock)
    if env == CARTPOLE:
        shared |= {"env": marlkit.Copies(env, copies=8), "net": "mlp", "steps": 200_000}
    return Job(name, recipes.train, algorithm=algorithm, **shared | size.train)


@cache
def least_reward(env):
    with marlkit.open_env(env) as (team, _):
        return 0 if env == CARTPOLE else team.least_reward


def certifications(size, policy, env, sigma, seed, with_crop):
    def job(label, function, **options):
        name = f"{policy.name}/certified/sigma-{sigma}/{label}"
        where = {"policy": policy, "env": env, "sigma": sigma, "seed": seed}
        return Job(name, function, **where, **size.smoothing | options)

    radii = [round(share * sigma, 9) for share in size.radii]
    search = {"kind": "return", "seconds": size.seconds, "attack_episodes": size.attack_episodes}
    if env == CARTPOLE:
        search |= {"horizon": 200, "least_reward": least_reward(env)}
    else:
        yield job("steps", certify_steps)
        yield job("steps-paper", certify_steps, method="paper")
    if env.startswith("smac"):
        trial = {"budgets": [sigma], "episodes": 10 * size.episodes, "votes": 1}
        trial |= {"attack_episodes": size.attack_episodes}
        yield job("wins", recipes.certify, kind="expected-return", **trial)
    # The real game has no snapshots to search with.
    if not env.startswith("smac/"):
        yield job("return", recipes.certify, radii=radii, **search)
        # The paper prunes only where no reward is negative.
        papers = {"method": "paper", "seconds": size.paper_seconds}
        papers["least_reward"] = least_reward(env)
        yield job("return-paper", recipes.certify, **search | papers)
        if with_crop:
            yield job("return-crop", recipes.certify, method="crop", radii=radii, **search)


def jobs_of(size, env, seed):
    size = replace(size, **size.caps.get(env, {}))
    algorithms = PAPERS if env in size.only_papers_algorithms else PAPERS + OTHERS
    for algorithm in ["vdn"] if env == CARTPOLE else algorithms:
        plain = training(size, algorithm, env, seed)
        for sigma in size.sigmas:
            yield from certifications(size, plain, env, sigma, seed, algorithm in PAPERS)
        for sigma in () if env == CARTPOLE else size.sigmas:
            noise = sigma if size.hardens_at_each_sigma else HARDENED_AT.get(env, 0.1)
            name = plain.name.replace("/plain/", f"/hardened-{noise}/")
            options = {"env": env, "sigma": noise, "seed": seed, **ANY_LOSS, **size.harden}
            hardened = Job(name, recipes.harden, policy=plain, **options)
            yield from certifications(size, hardened, env, sigma, seed, with_crop=False)


def run(study):
    envs = [env.replace("SMAC/", f"{study.game}/") for env in study.size.envs]
    for env in envs:
        marlkit.make_env(env).close()
    size = study.size = replace(study.size, envs=envs)
    study.run(job for seed in size.seeds for env in envs for job in jobs_of(size, env, seed))


def add_arguments(parser):
    parser.add_argument("--envs", nargs="+", help="default: those of the size")
    parser.add_argument("--sigmas", nargs="+", type=float, help="default: those of the size")


if __name__ == "__main__":
    main("smoothing-paper", __doc__, SIZES, add_arguments, run, smoothing_tables.tables)
