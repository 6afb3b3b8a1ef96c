"""Exact copies of live objects, as pickles that never leave memory.

A class's own pickling hooks are bypassed, since many drop state: EzPickle's builds a fresh
environment. What cannot be copied exactly is withheld, and a copy that touches it fails.
"""

import io
import operator
import pickle
import random
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import cache
from logging import Logger
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

_PROTOCOL = 4
_LARGE_BYTES = 1024
_HOOKS = frozenset({"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"})
_EXACT_HOOKS = frozenset(
    {"array", "builtins", "collections", "datetime", "decimal", "functools", "itertools"}
    | {"numpy", "operator", "random", "re", "types"}
)
"""The packages whose compiled types pickle all of their state."""
_PRIVATE_MEMORY = frozenset({"NoneType", "bytes", "bytearray", "PyCapsule", "_MemInfo"})
"""What an array's memory may belong to. Anything else, such as a file, may change behind it."""
_CONSTANTS = (type, ModuleType, CodeType, Enum, Logger, np.dtype, np.ufunc, re.Pattern)
_VALUES = (str, bytes, tuple, np.generic)
GLOBAL_GENERATORS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"])


class WithheldError(Exception):
    """A copy used an object that it was not given."""


class Withheld:
    """Stands in a copy for a lock, a window or the like. Uses are noted, in case one is caught."""

    def __init__(self, name: str, uses: list[str]) -> None:
        object.__setattr__(self, "parts", (name, uses))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        name, uses = object.__getattribute__(self, "parts")
        uses.append(name)
        raise WithheldError(name)

    __getattribute__ = __setattr__ = __bool__ = __eq__ = __hash__ = __call__ = _refuse
    __len__ = __iter__ = __next__ = __contains__ = __getitem__ = __setitem__ = _refuse
    __enter__ = __exit__ = _refuse


class Copier:
    """Dumps and loads objects. Classes, modules and whatever is `share`d are not copied."""

    def __init__(self) -> None:
        self.uses: list[str] = []
        """The types of the withheld objects that copies have touched."""
        self.shared: list[Any] = []
        self.numbers: dict[int, int] = {}
        """Places in `shared`, by id."""
        self.large: dict[bytes, bytes] = {}
        """Array contents that many dumps are likely to hold."""
        self.emulators: dict[int, tuple[Any, Any]] = {}
        """By id, each with the type of its saved states."""
        # A copy of a global generator would hide that the environment draws from it.
        self.share([self.uses, *GLOBAL_GENERATORS])

    def share(self, objects: Iterable[Any]) -> None:
        for each in objects:
            if self.numbers.setdefault(id(each), len(self.shared)) == len(self.shared):
                self.shared.append(each)

    def dump(self, root: Any) -> bytes:
        pickler = _Pickler(file := io.BytesIO(), self)
        pickler.dump(root)
        if pickler.has_shared_by_name:
            # Later dumps refer to such an object by its index, and equal states need equal dumps.
            _Pickler(file := io.BytesIO(), self).dump(root)
        return file.getvalue()

    def load(self, data: bytes) -> Any:
        return _Unpickler(data, self.shared).load()

    def contents(self, root: Any) -> list[Any]:
        """The objects that a dump of `root` copies, as far as it gets, and not plain values."""
        pickler = _Pickler(io.BytesIO(), self)
        with suppress(Exception):
            pickler.dump(root)
        met = [each for _, each in pickler.memo.copy().values()]
        return [e for e in met if not issubclass(type(e), _VALUES) and id(e) not in pickler.left]

    def share_large_arrays(self, root: Any) -> None:
        """Arrays that still hold what those in `root` hold now will take no room in a dump."""
        for each in self.contents(root):
            if type(each) is np.ndarray and each.nbytes >= _LARGE_BYTES:
                data = each.tobytes("A")
                self.share([self.large.setdefault(data, data)])

    def dump_set(self, members: set[Any] | frozenset[Any]) -> Any:
        """A set's order depends on its history, so a rebuilt one may iterate differently."""
        return Withheld("set", self.uses)


class StateReader(Copier):
    """Its dumps are compared and never loaded, so they can include sets."""

    def dump_set(self, members: set[Any] | frozenset[Any]) -> Any:
        return list(members)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, pid: Any) -> Any:
        return self._shared[pid] if type(pid) is int else pid


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, copier: Copier) -> None:
        super().__init__(file, _PROTOCOL)
        self._copier, self._numbers = copier, copier.numbers
        self.left: set[int] = set()
        """The ids of the objects that were withheld or shared."""
        self.has_shared_by_name = False

    def persistent_id(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if kind is str or kind is int or kind is float:
            return None
        number = self._numbers.get(id(obj))
        if number is not None:
            return number
        # `reducer_override` is not asked about sets.
        if kind is set or kind is frozenset:
            return self._copier.dump_set(obj)
        if is_constant(kind) or (kind is FunctionType and "<locals>" not in obj.__qualname__):
            self._copier.share([obj])
            return self._numbers[id(obj)]
        return None

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        reduced = _reducer(kind)(obj, self._copier)
        if reduced is None:
            self.left.add(id(obj))
            return Withheld, (kind.__name__, self._copier.uses)
        if isinstance(reduced, str):
            # Pickle would import it by this name, which fails for many compiled functions.
            self._copier.share([obj])
            self.left.add(id(obj))
            self.has_shared_by_name = True
            return operator.getitem, ((obj,), 0)
        return reduced


def is_compiled_function(kind: type[Any]) -> bool:
    """Whether it is the type of Cython's or Numba's functions, or of `functools.cache`'s."""
    return any(hasattr(kind, name) for name in ("func_code", "get_call_template", "cache_info"))


def is_emulator(kind: type[Any]) -> bool:
    """Whether it is the type of an Atari emulator."""
    return hasattr(kind, "cloneState") and hasattr(kind, "restoreState")


@cache
def is_constant(kind: Any) -> bool:
    """Whether objects of the type `kind` are shared between copies."""
    is_marker = kind is object or hasattr(kind, "__members__")
    return is_marker or issubclass(kind, _CONSTANTS) or is_compiled_function(kind)


@cache
def _reducer(kind: Any) -> Callable[[Any, Copier], Any]:
    """How to copy objects of a type. The result is as from `__reduce__`, or None to withhold."""
    if kind in _REDUCERS:
        return _REDUCERS[kind]
    if is_emulator(kind):
        return _reduce_emulator
    # A finaliser releases something that lies outside the object.
    if hasattr(kind, "__del__") or issubclass(kind, np.ndarray | set | frozenset):
        return _withhold
    with suppress(TypeError):
        # This fails if a compiled base class holds state.
        object.__new__(kind)
        return _reduce_attributes
    for base in kind.__mro__:
        is_opaque = _HOOKS & vars(base).keys() or _has_compiled_constructor(base)
        if is_opaque and str(base.__module__).partition(".")[0].lstrip("_") not in _EXACT_HOOKS:
            return _withhold
    return _reduce_by_hooks


def _has_compiled_constructor(kind: type[Any]) -> bool:
    return "__new__" in vars(kind) and not isinstance(kind.__new__, FunctionType)


def _withhold(obj: Any, copier: Copier) -> None:
    return None


def _reduce_by_hooks(obj: Any, copier: Copier) -> Any:
    try:
        return obj.__reduce_ex__(_PROTOCOL)
    # A cffi library has no hooks at all.
    except (AttributeError, NotImplementedError, TypeError, pickle.PicklingError):
        return None


@cache
def list_slots(kind: Any) -> tuple[Any, ...]:
    """Return the slot descriptors of the type `kind` and its bases."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return tuple(member for member in members if type(member) is MemberDescriptorType)


def _reduce_attributes(obj: Any, copier: Copier) -> Any:
    kind: Any = type(obj)
    filled = {}
    for number, slot in enumerate(list_slots(kind)):
        with suppress(AttributeError):
            filled[number] = slot.__get__(obj)
    attributes = object.__getattribute__(obj, "__dict__") if kind.__dictoffset__ else None
    return _blank, (kind,), (attributes, filled), None, None, _set_attributes


def _blank(kind: type[Any]) -> Any:
    return object.__new__(kind)


def _set_attributes(obj: Any, state: tuple[dict[str, Any] | None, dict[int, Any]]) -> None:
    kind: Any = type(obj)
    attributes, filled = state
    if attributes is not None:
        object.__setattr__(obj, "__dict__", attributes)
    for number, value in filled.items():
        list_slots(kind)[number].__set__(obj, value)


def _reduce_array(array: NDArray[Any], copier: Copier) -> Any:
    """NumPy's own hooks would part a view from the array that it looks into."""
    owner = array
    while isinstance(base := _base(owner), np.ndarray):
        owner = base
    if array.dtype.hasobject:
        return _reduce_by_hooks(array, copier) if owner is array else None
    if type(base).__name__ not in _PRIVATE_MEMORY:
        return None
    if not owner.flags.forc:
        # Its memory has no gaps, but its axes are in some other order.
        return _reduce_by_hooks(array, copier) if owner is array else None
    if owner is array:
        data = array.tobytes("A")
        data = copier.large.get(data, data) if len(data) >= _LARGE_BYTES else data
        return _array, (array.shape, array.dtype, data, array.strides)
    offset = array.ctypes.data - owner.ctypes.data
    return np.ndarray, (array.shape, array.dtype, owner, offset, array.strides)


def _base(array: NDArray[Any]) -> Any:
    base: Any = array.base
    return base.base if isinstance(base, np.void) else base


def _array(shape: Any, dtype: np.dtype[Any], data: bytes, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, bytearray(data), 0, strides)


def _reduce_record(record: np.void, copier: Copier) -> Any:
    """A record that was taken from an array is a view of it."""
    return operator.getitem, (np.asarray(record), ())


def _reduce_function(function: FunctionType, copier: Copier) -> Any:
    """A closure is state. It often holds the environment itself."""
    copier.share([function.__globals__])
    parts = function.__code__, function.__globals__, None, None, function.__closure__
    names = "__defaults__", "__kwdefaults__", "__dict__", "__name__", "__qualname__"
    return FunctionType, parts, {n: getattr(function, n) for n in names}, None, None, _set_each


def _reduce_cell(cell: CellType, copier: Copier) -> Any:
    try:
        return CellType, (), {"cell_contents": cell.cell_contents}, None, None, _set_each
    except ValueError:
        return CellType, ()


def _set_each(obj: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(obj, name, value)


def _reduce_emulator(emulator: Any, copier: Copier) -> Any:
    """All copies share an Atari emulator, and a load rewinds it: only the last may be used."""
    # Its saved state has neither the last action nor the last picture.
    if emulator.getFloat("repeat_action_probability") or emulator.getBool("color_averaging"):
        return None
    state = emulator.cloneState(include_rng=True)
    handle = copier.emulators.setdefault(id(emulator), (emulator, type(state)))
    copier.share([handle])
    return _rewind, (handle, state.serialize())


def _rewind(handle: tuple[Any, Any], state: bytes) -> Any:
    emulator, state_type = handle
    emulator.restoreState(state_type(state))
    return emulator


_REDUCERS: dict[type[Any], Callable[[Any, Copier], Any]] = {
    np.ndarray: _reduce_array,
    np.void: _reduce_record,
    FunctionType: _reduce_function,
    CellType: _reduce_cell,
    MethodType: lambda method, _: (MethodType, (method.__func__, method.__self__)),
    Withheld: lambda obj, _: (Withheld, object.__getattribute__(obj, "parts")),
}
