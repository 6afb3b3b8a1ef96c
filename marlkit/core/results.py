"""Results as strict JSON."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

NOT_IN_JSON = {"json": False}
"""Metadata for a field that is of use in Python only."""


@dataclass(frozen=True)
class Result:
    def to_dict(self) -> dict[str, Any]:
        """Plain values. JSON has no infinity, so that is the string "Infinity"."""
        shown = [field.name for field in fields(self) if field.metadata != NOT_IN_JSON]
        return {name: _plain(getattr(self, name)) for name in shown}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return json.dumps(value)
    return value
