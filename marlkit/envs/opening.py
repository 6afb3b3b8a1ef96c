"""Whatever a user passes as `env`, opened as a TeamEnv."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated, Any, cast

import gymnasium
from msgspec import Meta
from pettingzoo import AECEnv

from marlkit.core.env import Frame, TeamEnv
from marlkit.core.errors import MarlkitError
from marlkit.core.options import Positive, checked
from marlkit.core.spec import TeamSpec
from marlkit.envs.adaptation import as_parallel
from marlkit.envs.checksums import LABEL_ATTRIBUTE, hash_unnamed_env
from marlkit.envs.copies import AnyParallelEnv, PettingZooCopies, StateSize
from marlkit.envs.face import PettingZooFace
from marlkit.envs.names import Label, env_factory, label_of
from marlkit.envs.parallel import WorkerCopies

Source = str | Callable[[], Any] | AnyParallelEnv | AECEnv[Any, Any, Any] | gymnasium.Env[Any, Any]
Factory = Callable[[], AnyParallelEnv]

COPIES = 32
SLOW_COPIES = 4
"""Not the number of cores, since results would then differ from one machine to the next."""
WAVE_BYTES = 512 << 20
"""By default, fewer copies run where an episode from each would take more than this."""
USUAL_STEPS = 1000
"""The length of those episodes, unless the time limit is shorter."""
HANG_SECONDS = 600.0


@dataclass(frozen=True)
class Copies:
    """An environment, and how to run it. Pass it wherever a function takes `env`.

    Args:
        env: A name or a factory.
        copies: How many episodes run side by side: 32, or 4 if the metadata says "slow", or
            fewer if their observations are large.
        workers: How many processes hold them: none, or one for each copy of a slow environment.
        hang_seconds: How long a worker may take to step or reset its copies: 600.
    """

    env: Source
    _: KW_ONLY
    copies: int | None = None
    workers: int | None = None
    hang_seconds: float | None = None


EnvLike = Source | Copies


@contextmanager
def open_env(env: EnvLike) -> Iterator[tuple[TeamEnv, Label]]:
    """Open copies of `env`, and close all that were made here."""
    plan = env if isinstance(env, Copies) else Copies(env)
    copies = checked("copies", plan.copies, Annotated[int, Meta(ge=1, le=4096)] | None)
    workers = checked("workers", plan.workers, Annotated[int, Meta(ge=0, le=256)] | None)
    hang_seconds = checked("hang_seconds", plan.hang_seconds, Positive | None)
    factory = _factory(plan.env)
    with ExitStack() as stack:
        # An instance that the caller passed in stays the caller's to close.
        first = stack.enter_context(closing(factory())) if factory else as_parallel(plan.env)
        # A subclass or wrapper may change the rules, so only the face itself runs in batch.
        if type(first) is PettingZooFace:
            # Only a name is sure to give a face that the caller does not hold too.
            team = first.team if isinstance(plan.env, str) else first.build()
            team.max_copies = min(team.max_copies, copies or team.max_copies)
        elif factory:
            team = _many(plan.env, factory, first, copies, workers, hang_seconds)
        elif workers or hang_seconds or (copies or 1) > 1:
            raise MarlkitError(
                "An instance is one copy, in this process. Pass a name or a factory."
            )
        else:
            team = PettingZooCopies(first)
        if team is not vars(first).get("team"):
            stack.callback(team.close)
        label = label_of(first)
        if LABEL_ATTRIBUTE not in vars(first):
            label = replace(label, checksum=hash_unnamed_env(first, team.spec))
        yield team, label


def _factory(source: Source) -> Factory | None:
    make = env_factory(source) if isinstance(source, str) else source
    return (lambda: as_parallel(make())) if callable(make) else None


def _many(
    source: Source,
    factory: Factory,
    first: AnyParallelEnv,
    copies: int | None,
    workers: int | None,
    hang_seconds: float | None,
) -> TeamEnv:
    slow = getattr(first, "metadata", {}).get("slow")
    here = PettingZooCopies(first, factory, copies or (SLOW_COPIES if slow else COPIES))
    if copies is None:
        here.max_copies = min(here.max_copies, max(_copies_that_fit(here.spec), workers or 1))
    copies = here.max_copies
    if workers is None:
        workers = copies if slow else 0
    if workers > copies:
        raise MarlkitError(f"{workers} workers need as many copies, and there are {copies}.")
    if not workers:
        if hang_seconds:
            raise MarlkitError("Only a worker can be stopped when it hangs: add workers=1.")
        return here
    # Some environments remember their resets, so copy 0 alone is probed, as it is without workers.
    sizes: list[StateSize] = ["probe", *[here.own_state_size] * (workers - 1)]
    shares = [partial(_share, source, copies, size) for size in sizes]
    team = WorkerCopies(here.spec, shares, copies, hang_seconds or HANG_SECONDS)
    team.least_reward, team.enforces_horizon = here.least_reward, here.enforces_horizon
    team.is_seedable = here.is_seedable
    team.snapshot_obstacle = here.snapshot_obstacle or team.snapshot_obstacle
    return team


def _copies_that_fit(spec: TeamSpec) -> int:
    step_bytes = sum(array.nbytes for array in vars(Frame.blank(spec, 1)).values())
    return WAVE_BYTES // (step_bytes * min(spec.horizon or USUAL_STEPS, USUAL_STEPS))


@contextmanager
def _share(source: Source, copies: int, state_size: StateSize) -> Iterator[TeamEnv]:
    """One worker's copies. It gets `source` and not the factory, since a name always pickles."""
    factory = cast(Factory, _factory(source))
    with (
        closing(factory()) as first,
        closing(PettingZooCopies(first, factory, copies, state_size)) as team,
    ):
        yield team
