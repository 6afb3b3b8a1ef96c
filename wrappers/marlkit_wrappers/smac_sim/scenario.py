"""Scenarios: the built-in maps, and users' own, which have the same fields."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from marlkit import MarlkitError, unknown_name
from marlkit_wrappers.smac_sim.records import MAX_UNITS
from marlkit_wrappers.smac_sim.units import Length, Table, UnitKind

MAX_FILE_BYTES = 1 << 20
ORDERS = ("attack-move", "guard", "hunt")

Point = tuple[Length, Length]


class Group(Table):
    unit: str
    at: Point
    count: Annotated[int, Meta(ge=1, le=MAX_UNITS)] = 1


Army = Annotated[tuple[Group, ...], Meta(min_length=1)]


class Plan(Table):
    """A scenario file."""

    allies: Army
    enemies: Army
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 150
    terrain: str = "lane"
    """The name of a built-in one, or a drawing."""
    order: str = "attack-move"
    goal: Point | None = None
    """Where the enemies attack-move to; by default, the first group of allies."""
    goal_end: Point | None = None
    """With this, the goal is a random point on the line from `goal` to here."""
    enemy_types: tuple[str, ...] | None = None
    """The order of the enemies' type bits, if it is not alphabetical."""
    units: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)

    @property
    def destination(self) -> Point:
        return self.goal or self.allies[0].at


@dataclass(frozen=True)
class Scenario:
    """A plan whose names are resolved."""

    plan: Plan
    kinds: Mapping[str, UnitKind]
    """Those that fight here, in alphabetical order."""
    drawing: str


@cache
def built_in(what: Literal["maps", "terrains", "units"]) -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "data" / f"{what}.toml").read_text("utf-8"))


def read_fields(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise MarlkitError("The file must be saved as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise MarlkitError(f"The file cannot be read as TOML: {error}.") from None


def resolve(fields: Mapping[str, Any]) -> Scenario:
    """Check a scenario's fields. An error names the one at fault."""
    plan = _convert(fields, Plan, "")
    known = {name: _kind(name, plan.units.get(name, {})) for name in built_in("units") | plan.units}
    for side, army in (("allies", plan.allies), ("enemies", plan.enemies)):
        for index, group in enumerate(army):
            if group.unit not in known:
                raise faulty(f"{side}[{index}].unit", unknown_name("unit", group.unit, known))
        if headcount(army) > MAX_UNITS:
            raise faulty(side, f"A side has at most {MAX_UNITS} units.")
        if all(known[group.unit].weapon is None for group in army):
            raise faulty(side, "A side with only healers has already lost.")
    names = sorted({group.unit for group in plan.allies + plan.enemies})
    if plan.enemy_types is not None and sorted(plan.enemy_types) != names:
        raise faulty("enemy_types", f"It must list each of these once: {', '.join(names)}.")
    if plan.order not in ORDERS:
        raise faulty("order", unknown_name("order", plan.order, ORDERS))
    if plan.order != "attack-move" and (plan.goal or plan.goal_end):
        raise faulty("goal", 'Only order = "attack-move" has a goal.')
    return Scenario(plan, {name: known[name] for name in names}, _drawing(plan.terrain))


def headcount(army: Army) -> int:
    return sum(group.count for group in army)


def faulty(field: str, cause: object) -> MarlkitError:
    return MarlkitError(f"`{field}`: {cause}" if field else str(cause))


def _kind(name: str, changes: Mapping[str, Any]) -> UnitKind:
    """The built-in unit that it is `like`, or that has its name, with the changes."""
    units, changes = built_in("units"), dict(changes)
    like = changes.pop("like", None)
    if like is not None and str(like) not in units:
        raise faulty(f"units.{name}.like", unknown_name("unit", str(like), units))
    return _convert(_merged(units.get(like or name, {}), changes), UnitKind, f"units.{name}")


def _merged(base: Any, changes: Any) -> Any:
    if isinstance(base, Mapping) and isinstance(changes, Mapping):
        return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}
    return changes


def _drawing(terrain: str) -> str:
    terrains = built_in("terrains")
    if "\n" in terrain:
        return terrain
    if terrain not in terrains:
        raise faulty("terrain", unknown_name("terrain", terrain, terrains))
    return str(terrains[terrain])


def _convert[TableT: Table](fields: Mapping[str, Any], table: type[TableT], field: str) -> TableT:
    try:
        return msgspec.convert(fields, table)
    except msgspec.ValidationError as error:
        cause, *inner = re.split(r" - at `\$(.*)`$", str(error))
        raise faulty((field + "".join(inner)).lstrip("."), f"{cause}.") from None
