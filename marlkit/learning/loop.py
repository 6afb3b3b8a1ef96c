"""The learning loop, which can be stopped at any moment, and resumed."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from marlkit.core.errors import MarlkitError
from marlkit.core.files import damaged, read_tensors
from marlkit.core.policy import Policy
from marlkit.core.policy_file import POLICY_FILE, PolicyHeader
from marlkit.learning.held_out import HeldOut, latest_held_out
from marlkit.learning.journal import Journal, JournalConfig
from marlkit.learning.optimiser import Optimiser
from marlkit.learning.progress import progress_bar
from marlkit.learning.run_folder import RunFolder
from marlkit.learning.sources import Metrics, Source

Callback = Callable[[Metrics, Policy], object]
"""Is shown each row of metrics, and the policy that it is about. It may raise `StopRun`."""


class StopRun(Exception):  # noqa: N818 (it is no error)
    """Raised by a callback, it finishes the run with the policy as it is."""


@dataclass(frozen=True)
class Audience:
    """Who follows a run."""

    title: str
    progress: bool = False
    callback: Callback | None = None
    journal: JournalConfig = field(default_factory=JournalConfig)


def learn(source: Source[Any], audience: Audience, folder: RunFolder | None = None) -> Policy:
    """Train the policy of the source's algorithm, in place."""
    algorithm, policy = source.algorithm, source.algorithm.policy
    if folder and folder.is_finished:
        return _finished(policy, folder)
    optimiser, task = Optimiser(algorithm), policy.task
    with ExitStack() as stack:
        show = stack.enter_context(progress_bar(audience.title, audience.progress))
        journal = None
        if folder:
            # A stack of its own, so that its files close after the save on a failure.
            files = stack.enter_context(ExitStack())
            journal = Journal(folder, audience.journal, optimiser, source, files)
            policy.report = latest_held_out(journal.curve)
            stack.enter_context(_saving_on_failure(journal))

        def report(row: Metrics, score: float | None) -> None:
            policy.report = latest_held_out([row]) or policy.report
            if journal:
                journal.note(row, score)
            show(source.position.done / source.total, _in_words(row, policy.report))
            if audience.callback:
                audience.callback(dict(row), policy)

        algorithm.train()
        with suppress(StopRun):
            while source.position.done < source.total:
                if journal:
                    journal.mark()
                for batch in source.next_round(report):
                    optimiser.step(batch)
                    source.after_update(optimiser.loss, report)
                optimiser.check()
            source.finish(report)
        algorithm.eval()
        policy.switch_to(task)
        if journal:
            journal.finish()
    return policy


def _finished(policy: Policy, folder: RunFolder) -> Policy:
    file = folder.path / POLICY_FILE
    header, weights = read_tensors(file, "policy", PolicyHeader)
    try:
        policy.load_state_dict(weights)
    except RuntimeError:
        raise damaged(file, "policy of this run", "its weights have other shapes") from None
    policy.file = folder.directory.absolute() / POLICY_FILE
    policy.reward_scales = header.reward_scales
    policy.report = latest_held_out(folder.record().curve)
    folder.drop_checkpoint()
    return policy.eval()


def _in_words(row: Metrics, held_out: HeldOut | None) -> str:
    if "loss" in row:
        return f"loss {row['loss']:.3f}" + (f". {held_out.summary()}" if held_out else "")
    return f"{row['steps']:,} steps, return {row.get('mean_return', row.get('greedy_return')):.2f}"


@contextmanager
def _saving_on_failure(journal: Journal) -> Iterator[None]:
    try:
        with _exiting_on_sigterm():
            yield
    except BaseException as error:
        path = journal.folder.directory
        try:
            if journal.save():
                error.add_note(f"The run is saved in {path}. Go on with --resume (resume=True).")
        except MarlkitError:
            error.add_note(f"The last checkpoint in {path} is whole. Go on with --resume.")
        raise


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default, SIGTERM ends Python without unwinding. A handler of the user's own stays."""

    def leave(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
