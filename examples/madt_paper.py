"""Offline pre-trained multi-agent decision transformers (Meng et al., 2021).

Records datasets, and compares MADT with offline baselines, with MAPPO, with itself from scratch,
across maps and in three ablations. Run it again to resume. See docs/papers.md.
"""

import json
from dataclasses import dataclass, field, replace

from papers import madt_tables
from papers.madt_tables import INPUTS, LEARNERS, METHODS, PADDINGS, QUALITIES, STARTS
from papers.study import main
from papers.teachers import best_teacher

import marlkit
from marlkit import Job
from marlkit.experiments import recipes

PARTS = ("offline", "online", "transfer", "ablations")
FIVE = ("2m_vs_1z", "3m", "2s_vs_1sc", "3s_vs_3z", "3s_vs_4z")
TABLE_1 = (
    *FIVE,
    *("so_many_baneling", "8m", "MMM", "bane_vs_bane", "3s_vs_5z", "2c_vs_64zg", "8m_vs_9m"),
    *("5m_vs_6m", "3s5z", "10m_vs_11m", "MMM2", "3s5z_vs_3s6z", "corridor"),
)
NO_CLOCK = {"position": "none"}
"""For MADT. When things happen in one battle says little about another."""
TUNED = {"madt": NO_CLOCK, "bcq": {"threshold": 0.6}, "icq": {"temperature": 2}}
"""The baselines' are the best of three values on 2s3z, with seed 3. CQL's is its default."""
PATIENT = {"gamma": 0.998}
"""At 0.99, losing 2s_vs_1sc in 40 steps is worth as much as winning it in 140."""


@dataclass(frozen=True)
class Size:
    seeds: tuple = (0, 1, 2)
    parts: tuple = PARTS
    maps: tuple = ()
    """If given, these replace the next two."""
    offline_maps: tuple = ("3m", "2s3z", "3s5z")
    online_maps: tuple = ("3m", "2s3z")
    ablation_map: str = "2s3z"
    seen: tuple = FIVE
    unseen: dict = field(default_factory=lambda: {FIVE[-1]: FIVE[:-1]})
    """Each map, and those that are pre-trained on in its place."""
    tiers: dict = field(default_factory=dict)
    """Options of the MAPPO run whose stages play the poor, medium and good episodes."""
    teacher_steps: int = 1_000_000
    recorded: int = 1000
    offline: dict = field(default_factory=lambda: {"updates": 1000, "batch_steps": 256})
    updates_each: int = 400
    """For each map, in a model of several."""
    online: dict = field(default_factory=lambda: {"steps": 2_000_000, "evaluations": 100})
    """All online learners have the schedules of this many steps."""
    madt_steps: int = 400_000
    """A transformer's run is stopped here, since its steps cost five times as much as MAPPO's."""
    ablation_steps: int = 100_000
    few_shot_steps: int = 50_000
    """For each map."""
    episodes: int = 100
    """In each evaluation along a curve. A final one has five times as many."""


SIZES = {
    "quick": Size(
        seeds=(0,),
        offline_maps=("3m",),
        online_maps=("3m",),
        ablation_map="3m",
        seen=("3m", "2m_vs_1z"),
        unseen={"3s_vs_3z": ("3m", "2m_vs_1z")},
        tiers={"steps": 16_000, "round_steps": 500, "trial_episodes": 40},
        teacher_steps=50,
        recorded=8,
        offline={"updates": 2, "batch_steps": 50},
        updates_each=1,
        online={"steps": 200, "evaluations": 2, "epochs": 1},
        madt_steps=100,
        ablation_steps=100,
        few_shot_steps=50,
        episodes=1,
    ),
    "measured": Size(),
    "full": Size(
        seeds=(0, 1, 2, 3, 4),
        offline_maps=("2s3z", "3s5z", "3s5z_vs_3s6z", "corridor"),
        online_maps=TABLE_1,
        ablation_map="5m_vs_6m",
        tiers={"steps": 10_000_000},
        teacher_steps=10_000_000,
        offline={"updates": 5000},
        updates_each=2000,
        online={"steps": 10_000_000, "evaluations": 500},
        madt_steps=10_000_000,
        ablation_steps=10_000_000,
        few_shot_steps=500_000,
    ),
}


def record_tiers(folder, env, episodes, **options):
    return marlkit.collect_tiers(env, episodes, out=folder, overwrite=True, **options)


def record_best(folder, env, episodes, steps):
    data = marlkit.collect(best_teacher(env, steps), env, episodes, out=folder, overwrite=True)
    return {"mean_return": data.mean_return, "win_rate": data.summarise().win_rate}


def learn_offline(folder, tiers, quality, **arguments):
    return recipes.pretrain(folder, data=tiers / quality, **arguments)


def learn_online(folder, most_steps, least_steps=0, **arguments):
    """Fine-tune a `policy`, or train an `algorithm`, until an evaluation is all wins.

    The result has the greedy evaluations.
    """

    def stop(metrics, policy):
        if "greedy_win_rate" in metrics:
            enough = least_steps if metrics["greedy_win_rate"] == 1 else most_steps
            if metrics["steps"] >= enough:
                raise marlkit.StopRun

    learn = recipes.finetune if "policy" in arguments else recipes.train
    figures = learn(folder, callback=stop, **arguments)
    curve = json.loads((folder / "run.json").read_bytes())["curve"]
    return figures | {"curve": [row for row in curve if "greedy_return" in row]}


class Plan:
    """The jobs of one seed. Each part's method yields them."""

    def __init__(self, study, seed):
        self.study, self.size, self.seed = study, study.size, seed

    def job(self, name, function, maps, **arguments):
        shared = {"env": envs(self.study, maps), "seed": self.seed}
        name = f"runs/{self.study.game}/{name}/seed-{self.seed}"
        return Job(name, function, **shared, episodes=5 * self.size.episodes, **arguments)

    def pretrained(self, name, quality, learner="madt", inputs=None):
        options = TUNED.get(learner, {}) | INPUTS.get(inputs, {})
        return self.job(
            f"{name}/{quality}/{inputs or learner}/offline",
            learn_offline,
            name,
            algorithm=learner,
            tiers=tiers(self.study, name),
            quality=quality,
            **self.size.offline | options,
        )

    def played(self, label, name, most_steps, **arguments):
        options = self.size.online | {"evaluation_episodes": self.size.episodes}
        return self.job(
            f"{name}/{label}", learn_online, name, most_steps=most_steps, **options, **arguments
        )

    def tuned(self, name, quality, method="ppo", inputs=None):
        start = self.pretrained(name, quality, inputs=inputs)
        label = f"{quality}/{inputs or 'madt'}/{method}"
        # The ablations compare curves of one length, and share plain PPO's with the online part.
        is_compared = (name, quality) == (self.size.ablation_map, "medium")
        least = self.size.ablation_steps if is_compared else 0
        most = self.size.madt_steps if method == "ppo" and inputs is None else least
        return self.played(label, name, most, least_steps=least, policy=start, method=method)

    def recorded(self, name, qualities):
        """A teacher's run may not pass through every quality."""
        found = self.study.results.get(tiers(self.study, name).name)
        return [each for each in qualities if found and found["tiers"][each]["episodes"]]

    def offline(self):
        for name in self.size.offline_maps:
            for quality in self.recorded(name, QUALITIES):
                yield from (self.pretrained(name, quality, learner) for learner in LEARNERS)

    def online(self):
        for name in self.size.online_maps:
            yield self.played("scratch/mappo", name, self.size.online["steps"], algorithm="mappo")
            steps = self.size.madt_steps
            yield self.played("scratch/madt", name, steps, algorithm="madt", **NO_CLOCK)
            yield from (self.tuned(name, quality) for quality in self.recorded(name, STARTS))

    def ablations(self):
        name = self.size.ablation_map
        for quality in self.recorded(name, ["medium"]):
            yield from (self.tuned(name, quality, method) for method in METHODS)
            yield from (self.tuned(name, quality, inputs=inputs) for inputs in INPUTS)

    def transfer(self):
        seen, steps = self.size.seen, self.size.few_shot_steps
        start = self.universal("seen/offline", seen, seen, **PATIENT)
        options = {"policy": start, "steps": steps * len(seen), **PATIENT}
        yield self.job("seen/few-shot", recipes.finetune, seen, **options)
        yield from (self.from_scratch("seen", name, **PATIENT) for name in seen)
        for name, sources in self.size.unseen.items():
            yield self.from_scratch("unseen", name)
            for padding in PADDINGS:
                place, room = f"unseen/{name}/{padding}", envs(self.study, name)
                start = self.universal(
                    f"{place}/zero-shot", sources, name, room=room, padding=padding
                )
                yield self.job(
                    f"{place}/few-shot", recipes.finetune, name, policy=start, steps=steps
                )

    def universal(self, label, sources, played_on, **options):
        data = [taught(self.study, name) for name in sources]
        options |= NO_CLOCK | self.size.offline | {"updates": self.size.updates_each * len(data)}
        return self.job(label, recipes.pretrain, played_on, algorithm="madt", data=data, **options)

    def from_scratch(self, group, name, **options):
        options |= NO_CLOCK | {"algorithm": "madt", "steps": self.size.few_shot_steps}
        return self.job(f"{group}/{name}/scratch", recipes.train, name, **options)


def envs(study, maps):
    return f"{study.game}/{maps}" if isinstance(maps, str) else [envs(study, m) for m in maps]


def tiers(study, name):
    options = {"env": envs(study, name), "episodes": study.size.recorded, **study.size.tiers}
    return Job(f"data/{study.game}/{name}/tiers", record_tiers, **options)


def taught(study, name):
    options = {"episodes": study.size.recorded, "steps": study.size.teacher_steps}
    return Job(f"data/{study.game}/{name}/best", record_best, env=envs(study, name), **options)


def play_at_random(folder, env, episodes):
    with marlkit.open_env(env) as (team, _):
        actions = team.spec.actions
    data = marlkit.collect(
        lambda seen: seen.new_zeros(len(seen), actions), env, episodes, epsilon=1
    )
    return {"mean_return": data.mean_return}


def run(study):
    """Every seed learns from the same datasets, which are recorded first."""
    size = study.size
    if size.maps:
        size = study.size = replace(size, offline_maps=size.maps, online_maps=size.maps)
    maps = {"offline": size.offline_maps, "online": size.online_maps}
    maps["ablations"] = [size.ablation_map]
    names = [name for part in size.parts for name in maps.get(part, ())]
    for env in envs(study, names):
        marlkit.make_env(env).close()
    chance = [
        Job(
            f"data/{study.game}/{name}/random",
            play_at_random,
            env=envs(study, name),
            episodes=size.recorded,
        )
        for name in size.unseen
        if "transfer" in size.parts
    ]
    study.run([*(tiers(study, name) for name in names), *chance])
    plans = [Plan(study, seed) for seed in size.seeds]
    study.run(job for plan in plans for part in size.parts for job in getattr(plan, part)())


def add_arguments(parser):
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all")
    parser.add_argument("--maps", nargs="+", help="for the offline and online parts, such as 3m")


if __name__ == "__main__":
    main("madt-paper", __doc__, SIZES, add_arguments, run, madt_tables.tables)
