"""The names `smac-sim/MAP` and `smac-sim/FILE.toml`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from marlkit import (
    EnvPlugin,
    MarlkitError,
    PettingZooFace,
    call_with_options,
    checked,
    unknown_name,
)
from marlkit_wrappers.smac_sim.env import Simulator
from marlkit_wrappers.smac_sim.records import NO_OP
from marlkit_wrappers.smac_sim.scenario import built_in, read_fields, resolve

FAMILY = "smac-sim/"
NAMES = tuple(FAMILY + name for name in built_in("maps"))


def _is_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def _read_definition(name: str) -> Any:
    """A scenario file's fields, or a built-in map's name."""
    return read_fields(Path(name.removeprefix(FAMILY)).expanduser()) if _is_file(name) else name


def _make(
    name: str,
    scenario: Mapping[str, Any] | None = None,
    illegal: str = "refuse",
    render_mode: str | None = None,
) -> PettingZooFace:
    """The fields in `scenario` replace those of the map or file."""
    source = name.removeprefix(FAMILY)
    if not _is_file(name) and name not in NAMES:
        raise unknown_name("environment", name, NAMES)
    forgiving = checked("illegal", illegal, Literal["refuse", "stop"]) == "stop"
    changes = checked("scenario", scenario or {}, dict[str, Any])
    try:
        fields = _read_definition(name) if _is_file(name) else built_in("maps")[source]
        build = partial(Simulator, resolve(fields | changes), forgiving=forgiving)
        return PettingZooFace(build, name, idle_action=NO_OP, render_mode=render_mode)
    except MarlkitError as error:
        raise MarlkitError(f"In the scenario {source}: {error}") from None


def make(name: str, **options: Any) -> PettingZooFace:
    face: PettingZooFace = call_with_options(partial(_make, name), options)
    return face


def _suggest(mappo: dict[str, Any], value_learning: dict[str, Any]) -> dict[str, Any]:
    # Memory triples the time of an update, and the observations leave little to remember.
    return {"mappo": mappo} | dict.fromkeys(("qmix", "vdn"), value_learning | {"net": "mlp"})


_USUAL = _suggest(
    {"steps": 2_000_000},
    {"steps": 700_000, "replay_ratio": 4, "exploration": 0.2, "gamma": 0.98},
)
_QUICK = _suggest({"steps": 600_000, "entropy": 0.02}, {"steps": 200_000, "exploration": 0.4})
plugin = EnvPlugin(
    make, NAMES, dict.fromkeys(NAMES, _USUAL) | {FAMILY + "3m": _QUICK}, _read_definition
)
