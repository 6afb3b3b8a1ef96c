"""Failures injected into file system operations."""

import errno
import os
from contextlib import contextmanager

import pytest

from marlkit import MarlkitError

OPERATIONS = ("fsync", "replace", "unlink", "rmdir")


class SimulatedKill(BaseException):
    """Raised by every operation after the fault, so that no cleanup handler has an effect."""


@contextmanager
def inject_fault(index, fault):
    """Fail operation `index` and suppress the error. Yields the list of attempted operations.

    KeyboardInterrupt is raised once. OSError and SimulatedKill persist.
    """
    attempted = []

    def wrap(name, operation):
        def run_operation(*arguments, **options):
            attempted.append(name)
            is_persistent = fault is not KeyboardInterrupt
            if len(attempted) == index + 1 or (is_persistent and len(attempted) > index):
                raise fault(errno.EIO, "Injected fault")
            return None if name == "fsync" else operation(*arguments, **options)

        return run_operation

    with pytest.MonkeyPatch.context() as patched:
        for name in OPERATIONS:
            patched.setattr(os, name, wrap(name, getattr(os, name)))
        try:
            yield attempted
        except (MarlkitError, KeyboardInterrupt, SimulatedKill):
            if len(attempted) <= index:
                raise


def read_visible_files(directory):
    """The content of each file outside hidden directories, by relative path."""
    files = {path.relative_to(directory): path for path in directory.rglob("*") if path.is_file()}
    return {
        name.as_posix(): path.read_bytes()
        for name, path in files.items()
        if not any(part.startswith(".") for part in name.parts)
    }
