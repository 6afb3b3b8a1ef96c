"""The error for an exception in an environment's own code."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from marlkit.core.errors import MarlkitError
from marlkit.envs.conventions import MASK_METHODS

_METHODS = {"reset", "seed", "step", "observe", "state", "observation_space", "action_space"}
_ADAPTER_MODULES = ("marlkit.envs.", "pettingzoo.utils.")


class EnvError(MarlkitError):
    """An environment's method raised the exception that is this one's `__cause__`."""


def convert_exception(error: Exception, method: str, context: str) -> Exception:
    """The exception to raise for `error`, which a call into an environment raised.

    Args:
        error: It is returned unchanged if it is marlkit's own, or a warning.
        method: The method that was called. The traceback may show that it called another.
        context: Such as "at step 3".
    """
    if isinstance(error, MarlkitError | Warning):
        return error
    frames = list(traceback.walk_tb(error.__traceback__))
    names = (
        frame.f_code.co_name
        for frame, _ in frames
        if not frame.f_globals.get("__name__", "").startswith(_ADAPTER_MODULES)
    )
    method = next((name for name in names if name in _METHODS or name in MASK_METHODS), method)
    frame, line = frames[-1]
    location = f"in {frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}, line {line})"
    converted = EnvError(
        f"The environment's {method}() raised {type(error).__name__} {context}, {location}: "
        + " ".join(str(error).split())
    )
    converted.__cause__ = error
    return converted


@contextmanager
def convert_exceptions(method: str, context: str) -> Iterator[None]:
    """Apply `convert_exception` to a block. Too slow for the stepping loop."""
    try:
        yield
    except Exception as error:
        raise convert_exception(error, method, context)  # noqa: B904
