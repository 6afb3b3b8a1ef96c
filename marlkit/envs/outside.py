"""State that an environment keeps outside its own objects, where no copy of it reaches."""

import dis
import pickle
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from hashlib import blake2b
from importlib.metadata import distributions
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from marlkit.core.env import SnapshotError
from marlkit.envs.pickling import Copier, StateReader, is_compiled_function

DIGEST_BYTES = 8
_FRAMEWORKS = frozenset(
    {"gym", "gymnasium", "marlkit", "pettingzoo"}
    | {"matplotlib", "numba", "numpy", "PIL", "pygame", "scipy", "torch"}
)
"""Not watched: their globals are registries and caches."""


def global_generators() -> tuple[Any, ...]:
    """A value that changes when Python's, NumPy's or torch's global generator is drawn from."""
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    torch = sys.modules.get("torch")
    return random.getstate(), numpy_state, torch and torch.get_rng_state().numpy().tobytes()


@contextmanager
def own_generators_only() -> Iterator[None]:
    before = global_generators()
    yield
    if global_generators() != before:
        raise SnapshotError(
            "The environment's step draws from a global random generator: give it its own"
        )


def count_entropy_reads() -> int:
    """Return a counter of this thread's reads of the system's entropy, by Python or NumPy."""
    return _monitor_entropy()[threading.get_ident()]


@contextmanager
def forbid_entropy() -> Iterator[None]:
    """Raise a SnapshotError if the body, which is a step, creates a generator without a seed."""
    before = count_entropy_reads()
    yield
    if count_entropy_reads() != before:
        raise SnapshotError(
            "The environment's step creates a random generator from the system's entropy, as a "
            "space does in sample() unless it was seeded. Create or seed it in reset(), from the "
            "seed"
        )


@cache
def _monitor_entropy() -> Counter[int]:
    """Start counting by thread id. NumPy seeds its generators through `SystemRandom`."""
    counts: Counter[int] = Counter()
    monitoring, seed_code = sys.monitoring, random.Random.seed.__code__

    def count_call(code: CodeType, offset: int) -> None:
        frame = sys._getframe(1)
        is_seeded = code is seed_code and frame.f_locals["a"] is not None
        caller = frame.f_back and frame.f_back.f_globals.get("__name__")
        # NumPy's unpickling and marlkit's adapters replace the state before they draw.
        if not is_seeded and _package(caller) not in ("marlkit", "numpy"):
            counts[threading.get_ident()] += 1

    # The other ids are reserved for debuggers, coverage, profilers and optimisers.
    tool_id = 3 if monitoring.get_tool(3) is None else 4
    monitoring.use_tool_id(tool_id, "marlkit")
    monitoring.register_callback(tool_id, monitoring.events.PY_START, count_call)
    readers = (vars(random.SystemRandom)[name] for name in ("random", "getrandbits", "randbytes"))
    for code in (seed_code, *(reader.__code__ for reader in readers)):
        monitoring.set_local_events(tool_id, code, monitoring.events.PY_START)
    return counts


class OutsideState:
    """The class attributes, globals, closures and defaults that an environment's code names.

    It follows the user's own code, and the packages that the environment's objects come from.
    """

    def __init__(self, env: Any) -> None:
        self._reader = StateReader()
        self._places: dict[str, Callable[[], Any]] = {}
        # The closures that the environment holds are copied with it.
        self._copied = {id(e): e for e in Copier().contents(env) if type(e) is FunctionType}
        code, seen = self._code_in(env), set()
        self._packages = {_package(each.__module__) for each in code}
        while code:
            each = code.pop()
            if id(each) not in seen:
                seen.add(id(each))
                code += self._follow(each)

    def values(self) -> list[Any]:
        return [read() for read in self._places.values()]

    def objects(self) -> list[Any]:
        """All that `digest` covers."""
        return self._reader.contents(self.values())

    def digest(self) -> bytes:
        data = self._reader.dump(self.values()) if self._places else b""
        return blake2b(data, digest_size=DIGEST_BYTES).digest()

    def generators(self, env: Any) -> set[bytes]:
        """The states of the random generators in `env`, and outside it."""
        met = self._reader.contents((env, self.values()))
        states: list[Any] = [e.state for e in met if issubclass(type(e), np.random.BitGenerator)]
        states += [each.getstate() for each in met if type(each) is random.Random]
        return set(map(pickle.dumps, states))

    def _code_in(self, value: Any) -> list[Any]:
        known = len(self._reader.shared)
        met = self._reader.contents(value) + self._reader.shared[known:]
        return [function for each in met for function in _code_of(each)]

    def _follow(self, code: Any) -> Iterator[Any]:
        """Watch what a class or function names, and yield the code that it leads to."""
        if isinstance(code, type):
            yield from code.__bases__
            if self._is_watched(code.__module__):
                yield from self._watch(code, "", partial(_class_data, code))
                for member in list(vars(code).values()):
                    yield from _code_of(member)
        elif isinstance(code, FunctionType) and self._is_watched(code.__globals__.get("__name__")):
            yield from self._follow_function(code)

    def _follow_function(self, function: FunctionType) -> Iterator[Any]:
        instructions = list(_instructions(function.__code__))
        attributes = {i.argval for i in instructions if i.opname.endswith(("_ATTR", "_METHOD"))}
        names = [(function.__globals__, i.argval) for i in instructions if "GLOBAL" in i.opname]
        assigned = {i.argval for i in instructions if i.opname in ("STORE_GLOBAL", "STORE_ATTR")}
        modules = set()
        for namespace, name in names:
            value = namespace.get(name)
            yield from (code := _code_of(value))
            if isinstance(value, ModuleType):
                if self._is_watched(value.__name__) and value not in modules:
                    modules.add(value)
                    names += [(vars(value), attribute) for attribute in sorted(attributes)]
            elif name in assigned or (name in namespace and not code):
                yield from self._watch(namespace, name, partial(namespace.get, name))
        if id(function) not in self._copied and any(_function_data(function)):
            yield from self._watch(function, "", partial(_function_data, function))

    def _watch(self, holder: Any, name: str, read: Callable[[], Any]) -> list[Any]:
        place = f"{id(holder)}.{name}"
        if place in self._places:
            return []
        self._places[place] = read
        return self._code_in(read())

    def _is_watched(self, module: str | None) -> bool:
        package = _package(module)
        if package in _FRAMEWORKS or (package in sys.stdlib_module_names and package != "__main__"):
            return False
        file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
        return package in self._packages or not _is_installed(file)


@cache
def _is_installed(file: str) -> bool:
    """Whether an installer wrote `file`, in site-packages or any other directory of `sys.path`."""
    roots = (root for root in map(Path, sys.path) if Path(file).is_relative_to(root))
    return "-packages" in file or any(Path(file) in _list_installed_files(root) for root in roots)


@cache
def _list_installed_files(directory: Path) -> frozenset[Path]:
    # A project's own egg-info lists its sources too, but has no RECORD.
    installed = [each for each in distributions(path=[str(directory)]) if each.read_text("RECORD")]
    return frozenset(directory / file for each in installed for file in each.files or ())


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _code_of(value: Any) -> list[Any]:
    """The class or functions that `value` is, or decorates. None of them if it is data."""
    kind = type(value)
    if issubclass(kind, type | FunctionType):
        return [value]
    if issubclass(kind, property):
        return [function for function in (value.fget, value.fset) if function]
    if kind in (staticmethod, classmethod) or is_compiled_function(kind):
        return _code_of(getattr(value, "__wrapped__", None))
    return []


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _class_data(kind: type[Any]) -> list[Any]:
    return [
        value
        for name, value in vars(kind).items()
        if type(value) is not FunctionType
        and not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
    ]


def _function_data(function: FunctionType) -> tuple[Any, ...]:
    return function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)
