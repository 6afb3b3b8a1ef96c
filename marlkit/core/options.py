"""Options are dataclass fields, whose annotations carry their ranges."""

import ast
import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from marlkit.core.errors import MarlkitError, unknown_name

Count = Annotated[int, msgspec.Meta(ge=1)]
Natural = Annotated[int, msgspec.Meta(ge=0)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
# The upper limits keep out infinity.
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


def option(default: Any, meaning: str, *, in_older_files: Any = dataclasses.MISSING) -> Any:
    """A dataclass field with the text that `marlkit list ALGORITHM` shows for it.

    A policy saved before the option existed takes `in_older_files`, or else the default.
    """
    older = {} if in_older_files is dataclasses.MISSING else {"in_older_files": in_older_files}
    return dataclasses.field(default=default, metadata={"meaning": meaning, **older})


def stated(config: type[Any], what: str) -> dict[str, Any]:
    """What `option` was told, by name. A subclass that only changes a default keeps the rest."""
    return {
        field.name: field.metadata[what]
        for base in reversed(config.__mro__)
        if dataclasses.is_dataclass(base)
        for field in dataclasses.fields(base)
        if what in field.metadata
    }


def option_names(*configs: type[Any]) -> list[str]:
    return [field.name for config in configs for field in dataclasses.fields(config)]


def describe(config: type[Any], defaults: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    values = dataclasses.asdict(configure(config, defaults))
    meanings = stated(config, "meaning")
    return {
        name: {"default": value, "meaning": meanings.get(name, "")}
        for name, value in values.items()
    }


def refuse_unknown_options(options: Mapping[str, Any], known: list[str]) -> None:
    for name in options:
        if name not in known:
            raise unknown_name("option", name, known)


def configure[ConfigT](config: type[ConfigT], options: Mapping[str, Any]) -> ConfigT:
    """Build `config` from those of `options` that it has."""
    kinds = get_type_hints(config, include_extras=True)
    given = [name for name in option_names(config) if name in options]
    return config(**{name: checked(name, options[name], kinds[name]) for name in given})


def checked(name: str, value: Any, kind: Any) -> Any:
    """`value` as type `kind`, within its range. Text is parsed, as the command line needs."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is not None and _is_float_list(kind):
        # One number, an array, or a sequence of numbers or their text.
        value = [_number(item) for item in np.ravel(np.array(value, object)).tolist()]
        value = [item.item() if isinstance(item, np.generic) else item for item in value]
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise unknown_name(name, str(value), map(str, get_args(kind)))
    try:
        is_text = _bare(kind) is str or get_origin(kind) is Literal
        return msgspec.convert(value if is_text else _number(value), kind, strict=False)
    except msgspec.ValidationError as error:
        raise MarlkitError(f"{name}={_shown(value)} is not valid. {error}.") from None


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _is_float_list(kind: Any) -> bool:
    return get_origin(_bare(kind)) is list and _bare(get_args(_bare(kind))[0]) is float


def _bare(kind: Any) -> Any:
    """A type without its annotations, or its `| None`."""
    return _bare(get_args(kind)[0]) if get_origin(kind) in (Annotated, Union, UnionType) else kind


def _number(value: Any) -> Any:
    """Text as the number that Python reads in it: msgspec alone refuses .5 and 500_000."""
    with contextlib.suppress(SyntaxError, ValueError, MemoryError, RecursionError):
        if isinstance(value, str) and type(parsed := ast.literal_eval(value)) in (int, float):
            return parsed
    return value
