"""Poor, medium and good datasets from the stages of one training run."""

from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from marlkit.core.algorithm import Algorithm
from marlkit.core.errors import MarlkitError
from marlkit.core.files import check_output_folder, write_json
from marlkit.core.options import Seed, checked
from marlkit.core.policy_file import POLICY_FILE
from marlkit.core.results import NOT_IN_JSON, Result
from marlkit.core.staging import Layout, Output, open_output
from marlkit.data.dataset import Dataset, DataSource
from marlkit.data.folder import DATASET_LAYOUT
from marlkit.envs.opening import EnvLike
from marlkit.learning.playing import EpisodeCount, collect
from marlkit.learning.run_folder import RUN_LAYOUT, Folder
from marlkit.learning.stages import Stages, trial_returns
from marlkit.learning.training import train
from marlkit.reports.tables import markdown_table

SHARES = {"poor": (0.25, 0.45), "medium": (0.55, 0.70), "good": (0.85, None)}
"""Of the way from the first return to the best: MADT's 5 to 9, 11 to 14 and 17 up, out of 20."""
STANDARD_ERRORS = 3.5
"""The best of 32 equal policies seldom leads the first by more."""
REPORT_FILE, TEACHER_FOLDER = "tiers.json", "teacher"
TIER_LAYOUT = Layout("tier", (*DATASET_LAYOUT.patterns, POLICY_FILE))
TIERS_LAYOUT = Layout(
    "tiers",
    (
        *(f"{TEACHER_FOLDER}/{pattern}" for pattern in RUN_LAYOUT.patterns),
        *(f"{name}/{pattern}" for name in SHARES for pattern in TIER_LAYOUT.patterns),
        REPORT_FILE,
    ),
    marker=REPORT_FILE,
)


@dataclass(frozen=True)
class Tier(Result):
    low: float
    high: float | None
    """The range of mean returns that it stands for. The best tier has no upper end."""
    stage_steps: int
    """How long the stage nearest to that range had trained."""
    trial_return: float
    episodes: int = 0
    """0 if the run did not pass through the range."""
    mean_return: float | None = None
    """Of the recorded episodes."""
    win_rate: float | None = None

    def covers(self, value: float) -> bool:
        return self.low <= value and (self.high is None or value <= self.high)

    @property
    def span(self) -> str:
        return f"{self.low:.2f} " + ("or more" if self.high is None else f"to {self.high:.2f}")


@dataclass(frozen=True)
class Tiers(Result):
    env: str | None
    first_return: float
    best_return: float
    tiers: dict[str, Tier]
    notes: tuple[str, ...]
    """A sentence for each tier that is missing, or whose mean return is outside its range."""
    datasets: dict[str, Dataset] = field(repr=False, compare=False, metadata=NOT_IN_JSON)
    """Of the tiers that were recorded."""

    def summary(self) -> str:
        rows = [
            (
                name,
                tier.span,
                f"{tier.mean_return:.2f}",
                "" if tier.win_rate is None else f"{tier.win_rate:.1%}",
                f"{tier.episodes:,}",
                f"{tier.stage_steps:,}",
            )
            for name, tier in self.tiers.items()
            if tier.episodes
        ]
        headings = ["Tier", "Range", "Mean return", "Win rate", "Episodes", "Training steps"]
        scale = (
            f"The run's return began at {self.first_return:.2f}, and its best was "
            f"{self.best_return:.2f}. Tiers are relative to those."
        )
        table = [markdown_table(headings, rows)] if rows else []
        return "\n\n".join([scale, *table, *self.notes])


def collect_tiers(
    env: EnvLike,
    episodes: int = 1000,
    seed: int = 0,
    *,
    algorithm: str | type[Algorithm] = "mappo",
    trial_episodes: int = 100,
    out: Folder = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Tiers:
    """Train as `train` does, and record `episodes` episodes for each tier that the run reached.

    Each stage of the run plays `trial_episodes` episodes, to show which tier it is in.
    """
    episodes, seed = checked("episodes", episodes, EpisodeCount), checked("seed", seed, Seed)
    trials = checked("trial_episodes", trial_episodes, Annotated[int, Meta(ge=2, le=100_000)])
    for name in options.keys() & {"resume", "callback"}:
        raise MarlkitError(
            f"The option {name!r} does not apply to tiers, which observe one uninterrupted run."
        )
    if isinstance(env, list | tuple):
        raise MarlkitError("`env` must be one environment: tiers are recorded for a single task.")
    options |= {"overwrite": overwrite, "progress": progress}
    if out is None:
        return _record_tiers(algorithm, env, episodes, trials, seed, None, options)
    with open_output(Path(out), TIERS_LAYOUT, overwrite) as output:
        for name in (TEACHER_FOLDER, *SHARES):
            check_output_folder(output.directory / name, overwrite)
        result = _record_tiers(algorithm, env, episodes, trials, seed, output.path, options)
        result = replace(result, notes=result.notes + _archive_missed_tiers(output, result))
        write_json(output.path / REPORT_FILE, "tiers", result.to_dict())
    for name, data in result.datasets.items():
        data.source = DataSource(str(output.directory.absolute() / name))
    return result


def _archive_missed_tiers(output: Output, result: Tiers) -> tuple[str, ...]:
    """Preserve each previous tier that `result` has no replacement for, and return notes."""
    notes = []
    for name in SHARES:
        if name not in result.datasets and TIER_LAYOUT.list_files(output.directory / name):
            candidates = (output.directory / f"{name}-previous-{index}" for index in count(1))
            archive = next(path for path in candidates if not path.exists())
            output.archived[name] = archive.name
            notes.append(f"The previous run's {name} tier is now in {archive}.")
    return tuple(notes)


def _record_tiers(
    algorithm: str | type[Algorithm],
    env: EnvLike,
    episodes: int,
    trials: int,
    seed: int,
    folder: Path | None,
    options: dict[str, Any],
) -> Tiers:
    overwrite, progress = options["overwrite"], options["progress"]
    kept, run = Stages(), folder and folder / TEACHER_FOLDER
    try:
        teacher = train(algorithm, env, seed=seed, out=run, callback=kept.watch, **options)
    except BaseException as failure:
        # The stages exist only in memory, so the run's advice to resume does not apply.
        notes = getattr(failure, "__notes__", [])
        notes[:] = [note for note in notes if "--resume" not in note]
        raise
    stages = kept.ending_with(teacher)
    # Another seed, so that a lucky trial is not repeated in the dataset.
    returns = trial_returns(stages, env, trials, seed ^ 1, progress)
    means = returns.mean(1)
    first, best = float(means[0]), float(means.max())
    error = np.sqrt(returns[[0, int(means.argmax())]].var(1, ddof=1).sum() / trials)
    improved = best - first > STANDARD_ERRORS * error and not np.isclose(best, first)
    tiers, datasets = {}, {}
    notes = [] if improved else ["The run did not clearly improve, so it has no tiers. Add steps."]
    for name, (least, most) in SHARES.items():
        low = first + least * (best - first)
        high = None if most is None else first + most * (best - first)
        nearest = int(np.abs(means - (best if high is None else (low + high) / 2)).argmin())
        tier = Tier(low, high, stages[nearest].steps, float(means[nearest]))
        place, policy = folder and folder / name, stages[nearest].policy
        if improved and tier.covers(tier.trial_return):
            datasets[name] = data = collect(
                policy, env, episodes, seed, out=place, overwrite=overwrite, progress=progress
            )
            if place:
                policy.save(place / POLICY_FILE)
            wins = data.summarise().win_rate
            tier = replace(tier, episodes=len(data), mean_return=data.mean_return, win_rate=wins)
        tiers[name] = tier
        if improved and (note := _shortfall(name, tier)):
            notes.append(note)
    name_of_env = teacher.origin.env if teacher.origin else None
    return Tiers(name_of_env, first, best, tiers, tuple(notes), datasets)


def _shortfall(name: str, tier: Tier) -> str | None:
    if tier.mean_return is None:
        return (
            f"The run never passed through the {name} tier ({tier.span}), so none was recorded: "
            f"the nearest stage earned {tier.trial_return:.2f}. A smaller round_steps or lr gives "
            "closer stages."
        )
    if tier.covers(tier.mean_return):
        return None
    return (
        f"The {name} tier's mean return, {tier.mean_return:.2f}, is outside its range "
        f"({tier.span}), though its stage earned {tier.trial_return:.2f} in the trial."
    )
