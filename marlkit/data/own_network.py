"""A network in a user's Python file. That runs code, so `load_policy` never comes here."""

from pathlib import Path

from marlkit.core.devices import Device
from marlkit.core.errors import MarlkitError
from marlkit.core.policy import Policy
from marlkit.core.user_code import load_callable
from marlkit.nets.plain import Scorer, place_policy


def names_own_network(path: Path) -> bool:
    return ".py:" in path.name and not path.exists()


def load_own_network(path: Path, device: Device | None = None) -> Policy | Scorer:
    """From `FILE.py:NAME`, where NAME is a policy, a torch module or a function of features."""
    found = load_callable(str(path), "network", "torch module or function")
    if isinstance(found, type):
        file, _, name = str(path).rpartition(":")
        raise MarlkitError(f"{name} is a class. Make an instance of it in {file}, and name that.")
    return place_policy(found, device)
