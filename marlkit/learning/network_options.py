"""Network options that only one type of network reads."""

from collections.abc import Mapping
from typing import Any

TRANSFORMER_OPTIONS = ("heads", "context", "position")


def find_unused_network_options(options: Mapping[str, Any]) -> list[str]:
    """The names in `options` that have no effect on the network `options["net"]`."""
    is_other_network = options.get("net") in ("mlp", "gru")
    return [name for name in TRANSFORMER_OPTIONS if is_other_network and name in options]
