"""Captures of an environment's object graph, and the locations at which two captures differ."""

import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property, partial
from hashlib import blake2b
from pathlib import PurePath
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields

from marlkit.envs.pickling import Copier, is_constant, is_emulator, list_slots

MISSING: Any = object()
"""The value of an attribute that is not set."""
_SCALARS = (type(None), int, float, complex, str, bytes, Enum, np.number, np.bool_)
_OPAQUE_PACKAGES = frozenset(
    {"_io", "asyncio", "concurrent", "logging", "multiprocessing", "pathlib", "queue"}
    | {"socket", "subprocess", "tempfile", "threading", "weakref"}
)
"""Their objects hold caches, or state that other threads use."""


@dataclass(frozen=True)
class Edge:
    """An attribute or an item of an object."""

    key: Any
    is_item: bool = False
    is_writable: bool = True

    def __str__(self) -> str:
        return f"[{self.key!r}]" if self.is_item else f".{self.key}"

    def read(self, holder: Any) -> Any:
        """Return the value in `holder`, or MISSING. No property or `__getattr__` runs."""
        return _list_children(holder).get(self, MISSING)

    def write(self, holder: Any, value: Any) -> None:
        """Set the value in `holder`, or delete it if `value` is MISSING."""
        if self.is_item:
            holder[self.key] = value
        elif value is not MISSING:
            object.__setattr__(holder, self.key, value)
        else:
            with suppress(AttributeError):
                object.__delattr__(holder, self.key)


Location = tuple[Edge, ...]
"""The edges from the root to a value."""


@dataclass(eq=False)
class Node:
    value: Any
    summary: Any
    """Its type and all that its children do not cover."""
    children: dict[Edge, "Node"] = field(default_factory=dict)


class StateGraph:
    """The state that is reachable from `root` now. Later mutations do not change the capture."""

    def __init__(self, root: Any, copier: Copier) -> None:
        """Graphs are comparable if they have the same `copier`, which dumps compiled values."""
        self.nodes = {id(root): Node(root, None)}
        self.root = self.nodes[id(root)]
        pending = [self.root]
        while pending:
            node = pending.pop()
            children = _list_children(node.value)
            node.summary = type(node.value).__name__, _summarise(node.value, children, copier)
            for edge, child in children.items():
                if id(child) not in self.nodes:
                    self.nodes[id(child)] = Node(child, None)
                    pending.append(self.nodes[id(child)])
                node.children[edge] = self.nodes[id(child)]

    def list_generators(self) -> list[Node]:
        """Return the nodes of all random generators."""
        return [node for node in self.nodes.values() if is_generator(node.value)]

    def find_differences(self, other: "StateGraph") -> Iterator[Location]:
        """Yield the innermost writable locations that cover every difference from `other`.

        A cache entry that this graph has, and the older graph `other` lacks, is no difference.
        """
        pending: deque[tuple[Node, Node, Location]] = deque([(self.root, other.root, ())])
        visited = {(self.root, other.root)}
        while pending:
            first, second, location = pending.popleft()
            for edge in first.children | second.children:
                ours, theirs = first.children.get(edge), second.children.get(edge)
                if _is_unset(theirs) and (_is_unset(ours) or _is_cache_entry(first, edge)):
                    continue
                if not (ours and theirs) or self._is_replaced(ours, theirs, other):
                    yield _trim_to_writable((*location, edge))
                elif (ours, theirs) not in visited:
                    # An immutable object is replaced in each of its holders, so each visits it.
                    if any(each.is_writable for each in ours.children):
                        visited.add((ours, theirs))
                    pending.append((ours, theirs, (*location, edge)))

    def _is_replaced(self, ours: Node, theirs: Node, other: "StateGraph") -> bool:
        if ours.summary != theirs.summary:
            return True
        # A dict with other keys differs as a whole, since a missing key has no value to taint.
        unmatched = (edge for edge in ours.children.keys() ^ theirs.children.keys() if edge.is_item)
        if any(edge in theirs.children or not _is_cache_entry(ours, edge) for edge in unmatched):
            return True
        # A reference that has moved between two persistent objects differs, and they do not.
        are_persistent = id(ours.value) in other.nodes and id(theirs.value) in self.nodes
        return bool(ours.children) and are_persistent and ours.value is not theirs.value


def is_generator(value: Any) -> bool:
    """Whether `value` is a stateful random generator of Python, NumPy or torch."""
    kinds: tuple[type, ...] = (np.random.Generator, np.random.BitGenerator, np.random.RandomState)
    torch = sys.modules.get("torch")
    kinds += (random.Random, torch.Generator) if torch else (random.Random,)
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def advance_generator(generator: Any) -> None:
    """Draw one number from a generator that `is_generator` accepts."""
    if isinstance(generator, np.random.BitGenerator):
        generator.random_raw()
    elif hasattr(generator, "random"):
        generator.random()
    else:
        sys.modules["torch"].rand(1, generator=generator, device=generator.device)


def _is_unset(node: Node | None) -> bool:
    return node is None or node.value is None


def _is_cache_entry(holder: Node, edge: Edge) -> bool:
    """Whether the child may have been computed lazily. Scalars are more often flags or counters."""
    descriptor = getattr(type(holder.value), str(edge.key), None)
    is_scalar = issubclass(type(holder.children[edge].value), _SCALARS)
    return isinstance(descriptor, cached_property) or not is_scalar


def _trim_to_writable(location: Location) -> Location:
    while location and not location[-1].is_writable:
        location = location[:-1]
    return location


def _is_plain(value: Any) -> bool:
    """Whether its repr identifies it."""
    kind = type(value)
    return issubclass(kind, _SCALARS) or (kind is tuple and all(map(_is_plain, value)))


@cache
def _is_opaque(kind: Any) -> bool:
    return is_constant(kind) or str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES


def _list_children(value: Any) -> dict[Edge, Any]:
    kind: Any = type(value)
    if issubclass(kind, _SCALARS) or _is_opaque(kind) or is_generator(value):
        return {}
    if kind is CellType:
        with suppress(ValueError):
            return {Edge("cell_contents"): value.cell_contents}
    if kind in _READ_ONLY_ATTRIBUTES:
        names = _READ_ONLY_ATTRIBUTES[kind]
        return {Edge(name, is_writable=False): getattr(value, name) for name in names}
    children = {}
    if issubclass(kind, dict) and all(map(_is_plain, value)):
        children = {Edge(key, is_item=True): item for key, item in dict.items(value)}
    elif issubclass(kind, dict) or (issubclass(kind, np.ndarray) and value.dtype == object):
        items = value.items() if issubclass(kind, dict) else value.flat
        children = {Edge(index, True, is_writable=False): item for index, item in enumerate(items)}
    elif issubclass(kind, list | deque | tuple) and not all(map(_is_plain, value)):
        is_writable = not issubclass(kind, tuple)
        children = {Edge(index, True, is_writable): item for index, item in enumerate(value)}
    if kind.__dictoffset__:
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            children |= {Edge(name): item for name, item in attributes.items()}
    for slot in list_slots(kind) if hasattr(kind, "__slots__") else ():
        with suppress(AttributeError):
            children[Edge(slot.__name__)] = slot.__get__(value)
    return children


def _summarise(value: Any, children: dict[Edge, Any], copier: Copier) -> Any:
    kind: Any = type(value)
    torch = sys.modules.get("torch")
    if issubclass(kind, (*_SCALARS, PurePath)):
        return repr(value)
    if _is_opaque(kind):
        return None
    if is_generator(value):
        return _read_generator_state(value)
    if is_emulator(kind):
        return value.cloneState(include_rng=True).serialize()
    if torch and issubclass(kind, torch.Tensor):
        value = value.detach().cpu().to_dense().to(torch.complex128).numpy()
    if isinstance(value, np.ndarray | np.void) and not value.dtype.hasobject:
        # The padding of an aligned record is not initialised.
        array = np.ascontiguousarray(repack_fields(np.asarray(value), recurse=True))
        return value.shape, value.dtype, blake2b(array.tobytes()).digest()
    if issubclass(kind, dict | np.ndarray):
        return None
    if issubclass(kind, list | deque | tuple):
        return repr(list(value)) if all(map(_is_plain, value)) else len(value)
    if issubclass(kind, set | frozenset):
        return sorted(repr(member) if _is_plain(member) else "" for member in value)
    if kind is FunctionType:
        return value.__code__
    if kind in (CellType, *_READ_ONLY_ATTRIBUTES) or kind.__dictoffset__ or children:
        return None
    return copier.dump(value)


def _read_generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    generator = getattr(generator, "bit_generator", generator)
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    return generator.get_state().numpy().tobytes()


_READ_ONLY_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    BuiltinMethodType: ("__self__",),
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
}
