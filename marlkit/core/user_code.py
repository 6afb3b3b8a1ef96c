"""What a user names as `FILE.py:NAME` or `module:NAME`. Finding it runs their code."""

import pkgutil
import runpy
from pathlib import Path
from typing import Any

from marlkit.core.errors import MarlkitError


def load_callable(address: str, role: str, kinds: str) -> Any:
    """Errors say that it is meant to be the `role`, and one of the `kinds`."""
    source, _, name = address.rpartition(":")
    try:
        if source.endswith(".py"):
            found = runpy.run_path(source, run_name=Path(source).stem).get(name)
        else:
            found = pkgutil.resolve_name(address)
    except (ImportError, OSError, SyntaxError, AttributeError, ValueError) as error:
        raise MarlkitError(f"Cannot load the {role} {address!r}: {error}.") from error
    if not callable(found):
        raise MarlkitError(f"{source} has no {kinds} named {name!r}.")
    return found
