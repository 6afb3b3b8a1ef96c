"""Both papers on the simulator's 3m: pre-train and fine-tune MADT, then certify and attack it."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marlkit.core.files import check_output_folder, write_atomically
from marlkit.core.options import Seed, checked
from marlkit.core.policy import Policy
from marlkit.core.results import Result
from marlkit.data.dataset import Dataset
from marlkit.envs.names import make_env
from marlkit.experiments.hardening import harden
from marlkit.learning.loop import StopRun
from marlkit.learning.playing import collect, evaluate
from marlkit.learning.sources import Metrics
from marlkit.learning.training import finetune, pretrain, train
from marlkit.reports.page import report
from marlkit.reports.replay import save_replay
from marlkit.reports.robustness import Findings
from marlkit.reports.tables import markdown_table
from marlkit.smoothing.attacks import attack
from marlkit.smoothing.smoothed import SmoothedPolicy
from marlkit.smoothing.terms import shown

ENV = "smac-sim/3m"
SIGMA, RADIUS = 0.2, 0.2
TEACHER_WIN_RATE = 0.3
"""While exploring. The teacher stops there, so that its data leaves room for fine-tuning."""
QUICK_DIVISOR = 50


@dataclass(frozen=True)
class Stage(Result):
    policy: str
    mean_return: float
    win_rate: float | None
    attacked_return: float | None = None
    """The mean under PGD at `RADIUS`."""
    attacked_win_rate: float | None = None


@dataclass(frozen=True)
class Demo(Result):
    folder: str
    seconds: float
    stages: tuple[Stage, ...]
    clean_return: float
    """This and the next two are of the smoothed policy, in the episode of the demo's seed."""
    certified_return: float
    attacked_return: float
    statement: str
    page: str

    def summary(self) -> str:
        def format_cell(value: float | None, spec: str) -> str:
            return "" if value is None else format(value, spec)

        rows = [
            (
                stage.policy,
                format_cell(stage.mean_return, ".1f"),
                format_cell(stage.win_rate, ".0%"),
                format_cell(stage.attacked_return, ".1f"),
                format_cell(stage.attacked_win_rate, ".0%"),
            )
            for stage in self.stages
        ]
        headings = ["Stage", "Return", "Wins", "Return under PGD", "Wins under PGD"]
        return (
            f"{markdown_table(headings, rows)}\n\n"
            f"These are results of {ENV}, a simulator, and not of StarCraft II. PGD moves each "
            f"agent's observation by an ℓ2 norm of {RADIUS:g} at every step.\n\n"
            f"In one episode, the smoothed policy earns {self.clean_return:.2f} without an attack "
            f"and {self.attacked_return:.2f} under PGD. Its certified return at that radius is "
            f"{shown(self.certified_return)}:\n{self.statement}"
        )


def run_demo(
    output_directory: Path, *, seed: int, quick: bool, overwrite: bool, progress: bool = False
) -> Demo:
    """Run every stage, and write its files and an HTML report.

    Args:
        output_directory: Receives the dataset, a run directory for each policy, and the report.
        seed: Of every stage.
        quick: Do a fiftieth of the work, which is enough to check an install.
        overwrite: Whether `output_directory` may hold an earlier demo.
        progress: Show progress bars.

    Returns:
        The scores of each stage, and the certified return beside an attack.
    """
    seed, start_time = checked("seed", seed, Seed), time.perf_counter()
    check_output_folder(output_directory, overwrite)
    divisor = QUICK_DIVISOR if quick else 1
    common: dict[str, Any] = {"seed": seed, "progress": progress}
    data, policies = _train_policies(output_directory, divisor, overwrite=overwrite, **common)
    smoothed = SmoothedPolicy(policies["hardened"], SIGMA, seed=seed)
    smoothed_name = "Hardened" if policies["hardened"].report.accepted else "Not hardened"

    stages = [
        Stage("Dataset, from a half-trained QMIX", data.mean_return, data.summarise().win_rate)
    ]
    pgd: dict[str, Any] = {"radius": RADIUS, "iterations": 10 // divisor or 1, **common}
    for run_name, title, policy in (
        ("pretrained", "MADT, pre-trained", policies["pretrained"]),
        ("finetuned", "MADT, fine-tuned", policies["finetuned"]),
        ("hardened", f"{smoothed_name}, and smoothed at σ={SIGMA:g}", smoothed),
    ):
        clean = evaluate(policy, ENV, episodes=50 // divisor, **common)
        attacked = attack(policy, ENV, episodes=50 // divisor, **pgd)
        Findings(attacks=[attacked]).save(output_directory / run_name / "attacked", ENV)
        scores = clean.mean_return, clean.win_rate, attacked.mean_return, attacked.win_rate
        stages.append(Stage(title, *scores))

    episode = smoothed.certify(ENV, **common)
    bound = smoothed.certify_return(ENV, [RADIUS], seconds=15 / divisor, **common)
    attacked = attack(smoothed, ENV, episodes=1, same_start=True, **pgd)
    Findings([episode]).save(output_directory / "hardened/steps", ENV)
    Findings([bound], [attacked]).save(output_directory / "hardened/return", ENV)
    save_replay(episode, make_env(ENV, render_mode="rgb_array"), output_directory / "episode.gif")
    title = "The demo, at a fiftieth of its size" if quick else "The demo"
    page = report(output_directory, output_directory, title=title, overwrite=overwrite, **common)
    demo = Demo(
        folder=str(output_directory),
        seconds=time.perf_counter() - start_time,
        stages=tuple(stages),
        clean_return=episode.episode_return,
        certified_return=bound.bounds[RADIUS],
        attacked_return=attacked.mean_return,
        statement=bound.statement,
        page=page.page,
    )
    write_atomically(output_directory / "results.md", f"{demo.summary()}\n".encode())
    return demo


def _train_policies(
    output_directory: Path, divisor: int, **common: Any
) -> tuple[Dataset, dict[str, Policy]]:
    """The dataset, and the policies by the names of their run directories."""

    def stop_teacher(metrics: Metrics, policy: Policy) -> None:
        if metrics.get("win_rate", 0) >= TEACHER_WIN_RATE:
            raise StopRun

    def get_options(name: str) -> dict[str, Any]:
        return {"out": output_directory / name, **common}

    teacher = train(
        "qmix", ENV, steps=200_000 // divisor, callback=stop_teacher, **get_options("teacher")
    )
    data = collect(teacher, ENV, 1000 // divisor, epsilon=0.2, **get_options("dataset"))
    network: dict[str, Any] = {"width": 32, "context": 4, "position": "none"}
    pretrained = pretrain(
        "madt",
        data,
        updates=500 // divisor,
        batch_steps=256,
        **network,
        **get_options("pretrained"),
    )
    ppo: dict[str, Any] = {"lr": 2e-3, "round_steps": 4096, "epochs": 2, "evaluations": 10}
    finetuned = finetune(
        pretrained, ENV, steps=200_000 // divisor, **ppo, **get_options("finetuned")
    )
    hardened = harden(
        finetuned,
        ENV,
        SIGMA,
        steps=100_000 // divisor,
        attempts=1,
        updates=400 // divisor,
        episodes=100,
        max_return_loss=0.3,
        **get_options("hardened"),
    )
    return data, {"pretrained": pretrained, "finetuned": finetuned, "hardened": hardened}
