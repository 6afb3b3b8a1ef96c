"""Placeholders for values that must not affect an episode."""

from collections.abc import Iterable
from typing import Any, NoReturn

from marlkit.envs.pickling import Copier
from marlkit.envs.state_graph import MISSING, Location, StateGraph

_ACCUMULATING_METHODS = frozenset({"add", "append", "appendleft", "extend", "update"})


class TaintError(Exception):
    """A tainted value was about to affect control flow or untainted data."""


class Tainted:
    """Arithmetic on it is tainted too, and writes to it are dropped, so statistics can be kept.

    Any other use is appended to `uses`, in case the environment catches the TaintError.
    """

    __slots__ = ("_location", "_uses")

    def __init__(self, location: Location, uses: list[Location]) -> None:
        self._location, self._uses = location, uses

    def __repr__(self) -> str:
        return "<not set by reset(seed)>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __getattr__(self, name: str) -> Any:
        return self._propagate if name in (*_ACCUMULATING_METHODS, "copy") else self._refuse()

    def __array_ufunc__(self, ufunc: Any, method: str, *_: Any, **options: Any) -> "Tainted":
        return self if method == "__call__" and "out" not in options else self._refuse()

    def _propagate(self, *_: Any, **__: Any) -> "Tainted":
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self._uses.append(self._location)
        raise TaintError

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = _propagate
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __neg__ = __abs__ = _propagate
    __round__ = __getitem__ = __setitem__ = __copy__ = __deepcopy__ = _propagate
    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __int__ = __float__ = __index__ = __len__ = __iter__ = __next__ = __contains__ = _refuse
    __call__ = __enter__ = __exit__ = __rpow__ = __rfloordiv__ = __rmod__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _refuse
    __matmul__ = __rmatmul__ = __lshift__ = __rshift__ = __array__ = __delitem__ = _refuse


class Taint:
    """Replaces the values at `locations` in `root` by placeholders, until `remove` is called."""

    def __init__(self, root: Any, locations: Iterable[Location]) -> None:
        self.uses: list[Location] = []
        """The locations whose values have been used."""
        self.placeholders = {location: Tainted(location, self.uses) for location in locations}
        self._root = root
        self._originals: dict[Location, Any] = {}
        self._holders: dict[Location, Any] = {}

    def apply(self) -> None:
        """Write the placeholders. Call it again after a reset, which may have replaced them."""
        holders = {location: self._find_holder(location) for location in self.placeholders}
        for location, holder in holders.items():
            edge = location[-1]
            value = edge.read(holder)
            if holder is MISSING or (edge.is_item and value is MISSING):
                continue
            if type(value) is not Tainted:
                self._originals[location] = value
            self._holders[location] = holder
            edge.write(holder, self.placeholders[location])

    def remove(self, copier: Copier) -> None:
        """Restore the values that the placeholders replaced, also where those were assigned to."""
        for location, value in self._originals.items():
            location[-1].write(self._holders[location], value)
        originals = {
            id(self.placeholders[location]): None if value is MISSING else value
            for location, value in self._originals.items()
        }
        for node in StateGraph(self._root, copier).nodes.values() if originals else ():
            for edge, child in node.children.items():
                if edge.is_writable and id(child.value) in originals:
                    edge.write(node.value, originals[id(child.value)])

    def _find_holder(self, location: Location) -> Any:
        holder = self._root
        for edge in location[:-1]:
            holder = edge.read(holder)
            if holder is MISSING or type(holder) is Tainted:
                return MISSING
        return holder
