"""The folder of a run, which one process holds at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from marlkit.core.errors import MarlkitError
from marlkit.core.files import PARTIAL_FILES, read_json, write_json, writing
from marlkit.core.policy import Policy
from marlkit.core.policy_file import POLICY_FILE
from marlkit.core.staging import Layout, Output, holding, open_output
from marlkit.learning.checkpoints import CHECKPOINT_FOLDER, STATE_FILE
from marlkit.learning.metrics import EVENT_FILES, METRICS_FILE, TENSORBOARD_FOLDER
from marlkit.learning.settings import SETTINGS_FILE, Settings, read_settings

RUN_FILE, BEST_FILE, START_FILE = "run.json", "best.safetensors", "start.safetensors"
HARDENING_FILE = "hardening.json"
POLICY_FILES = (START_FILE, BEST_FILE, POLICY_FILE)
RUN_LAYOUT = Layout(
    "run",
    (
        *POLICY_FILES,
        SETTINGS_FILE,
        METRICS_FILE,
        HARDENING_FILE,
        f"{CHECKPOINT_FOLDER}/{STATE_FILE}",
        f"{CHECKPOINT_FOLDER}/replay-*.safetensors",
        f"{CHECKPOINT_FOLDER}/{PARTIAL_FILES}",
        f"{TENSORBOARD_FOLDER}/{EVENT_FILES}",
        RUN_FILE,
    ),
    marker=RUN_FILE,
    writer="run",
)

Folder = str | PathLike[str] | None


@dataclass(frozen=True)
class Run:
    """The record of a finished run."""

    algorithm: str
    env: str | None
    seed: int
    options: dict[str, Any]
    marlkit: str
    seconds: float
    curve: list[dict[str, int | float]]


class RunFolder:
    def __init__(self, output: Output, settings: Settings, start: Policy | None) -> None:
        self.directory, self.is_staged = output.directory, output.is_staged
        self.path = output.path
        """Where the run writes. If it is staged, its files reach `directory` once it finishes."""
        self.settings, self.checkpoint = settings, self.path / CHECKPOINT_FOLDER
        self.is_finished = (self.path / RUN_FILE).exists()
        self.has_checkpoint = (self.checkpoint / STATE_FILE).exists()
        self._start = start

    def begin(self) -> None:
        """Write the settings, which make the run resumable, after the starting policy."""
        if self._start is not None:
            self._start.save(self.path / START_FILE)
        write_json(self.path / SETTINGS_FILE, "settings", self.settings.sealed())

    def finish(self, policy: Policy, seconds: float, curve: list[dict[str, float]]) -> None:
        settings, env = self.settings, policy.origin.env if policy.origin else None
        name = "harden" if settings.job == "harden" else settings.algorithm
        marlkit = settings.versions["marlkit"]
        policy.save(self.path / POLICY_FILE)
        policy.file = self.directory.absolute() / POLICY_FILE
        record = Run(name, env, settings.seed, settings.options, marlkit, seconds, curve)
        write_json(self.path / RUN_FILE, "run", record)
        self.drop_checkpoint()

    def record(self) -> Run:
        return read_json(self.path / RUN_FILE, "run", Run, limit=1 << 30)

    def drop_checkpoint(self) -> None:
        partial = [*self.path.glob(PARTIAL_FILES), *self.checkpoint.glob(PARTIAL_FILES)]
        with writing(self.checkpoint):
            (self.checkpoint / STATE_FILE).unlink(missing_ok=True)
            for file in (*partial, *self.checkpoint.glob("replay-*.safetensors")):
                file.unlink()
        # Anything else in there is the user's.
        with suppress(OSError):
            self.checkpoint.rmdir()


def list_settings_files(directory: Path) -> list[Path]:
    """Those of the runs that can be resumed in `directory`: staged ones first, newest first."""
    paths = [*RUN_LAYOUT.list_staging_directories(directory), directory]
    return [path / SETTINGS_FILE for path in paths if (path / SETTINGS_FILE).is_file()]


def is_replaced_by_run(file: Path | None, out: Folder) -> bool:
    """Whether finishing a run in `out` replaces or deletes the policy file `file`."""
    if file is None or out is None:
        return False
    directory = Path(out).resolve()
    directories = [directory, *RUN_LAYOUT.list_staging_directories(directory)]
    # Either the file or its directory may be a symbolic link.
    paths = (file.resolve(), file.parent.resolve() / file.name)
    return any(path.name in POLICY_FILES and path.parent in directories for path in paths)


def find_original_start(file: Path | None, out: Folder) -> Path | None:
    """The starting policy of the in-place run in `out`, if that run has since replaced `file`."""
    if out is None or not is_replaced_by_run(file, out):
        return None
    directory = Path(out)
    with holding(directory, "run"):
        is_committed = list_settings_files(directory) == [directory / SETTINGS_FILE]
        start_file = directory / START_FILE
        return start_file if is_committed and start_file.exists() else None


@contextmanager
def run_folder(
    out: Folder,
    settings: Settings,
    overwrite: bool,
    resume: bool = False,
    start: Policy | None = None,
) -> Iterator[RunFolder | None]:
    """Lock `out` for the body. A previous run there is replaced only once this one has finished.

    Args:
        out: The output directory. If None, nothing is written and None is yielded.
        settings: Those of the run.
        overwrite: Whether to replace a previous run.
        resume: Whether to continue the run in `out` that has these settings.
        start: The policy that is fine-tuned or distilled. Its file becomes `settings.policy`. If
            the run replaces that file, the policy is copied to `START_FILE`.
    """
    if out is None:
        if resume:
            raise MarlkitError("Resuming needs the run's folder: pass --out (out=).")
        yield None
        return
    if resume and overwrite:
        raise MarlkitError("Choose one of resume and overwrite.")
    directory = Path(out)
    settings_files = list_settings_files(directory)
    checkpoints = (file.with_name(CHECKPOINT_FOLDER) / STATE_FILE for file in settings_files)
    if not (resume or overwrite) and any(map(Path.exists, checkpoints)):
        raise MarlkitError(
            f"{directory} already exists, and its run is unfinished. Go on with --resume "
            "(resume=True), choose another folder, or drop the run with --overwrite."
        )
    is_resumed = resume and bool(settings_files)
    with open_output(directory, RUN_LAYOUT, overwrite or is_resumed) as output:
        is_in_place = start is not None and is_replaced_by_run(start.file, out)
        if start is not None and start.file:
            start_file = directory.absolute() / START_FILE if is_in_place else start.file
            settings = replace(settings, policy=str(start_file))
        if is_resumed:
            _select_resumed_run(output, settings)
        yield RunFolder(output, settings, start if is_in_place else None)


def _select_resumed_run(output: Output, settings: Settings) -> None:
    """Point `output` at the newest run with `settings`, or raise the newest run's difference."""
    differences = []
    for file in list_settings_files(output.directory):
        if difference := next(read_settings(file).differences(settings), None):
            differences.append(f"Cannot resume: the run in {file.parent} {difference}.")
            continue
        output.path = file.parent
        names = set(RUN_LAYOUT.list_files(output.path))
        restarts = names.isdisjoint((RUN_FILE, f"{CHECKPOINT_FOLDER}/{STATE_FILE}"))
        # A run that lost its checkpoint restarts, and must not overwrite its trained policy.
        if restarts and POLICY_FILE in names:
            output.stage()
        return
    raise MarlkitError(differences[0])
