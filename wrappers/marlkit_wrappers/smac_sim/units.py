"""What a kind of unit is. Times are game seconds, and ranges run edge to edge."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Amount = Annotated[float, Meta(ge=0, le=100_000)]
SomeAmount = Annotated[float, Meta(ge=0.01, le=100_000)]
Seconds = Annotated[float, Meta(ge=0, le=1000)]
Length = Annotated[float, Meta(ge=0, le=64)]
Trait = Literal["light", "armoured", "biological"]
Moves = Literal["walking", "striding", "flying"]


class Table(Struct, kw_only=True, forbid_unknown_fields=True):
    """A table of a TOML file."""


class Beam(Table):
    """It burns a strip through the target, square to the line of fire."""

    half_length: Annotated[float, Meta(gt=0, le=64)]
    half_width: Length
    delay: Seconds


class Weapon(Table):
    damage: Amount
    range: Length
    period: Annotated[float, Meta(ge=0.125, le=1000)] = 1
    hits: Annotated[int, Meta(ge=1, le=100)] = 1
    hit_interval: Seconds = 0
    bonus: Amount = 0
    bonus_against: Trait | None = None
    wind_up: Seconds = 0
    backswing: Seconds = 0
    slop: Length = 1
    """How far past `range` the target may get during the wind-up."""
    missile_speed: SomeAmount | None = None
    hits_air: bool = False
    turret: bool = False
    """Whether it can attack in any direction without turning."""
    beam: Beam | None = None
    blast: Length = 0
    """The radius in which the unit explodes, when it attacks or dies."""

    def __post_init__(self) -> None:
        if self.bonus and self.bonus_against is None:
            raise ValueError("`bonus` needs `bonus_against`")


class Healing(Table):
    rate: Amount
    range: Length
    scan: Length
    """An enemy healer looks this far for patients."""
    cost: Amount
    """Energy for each point of health."""
    energy: Amount
    max_energy: SomeAmount
    energy_regeneration: Amount

    def __post_init__(self) -> None:
        if self.energy > self.max_energy:
            raise ValueError("`energy` is above `max_energy`")


class UnitKind(Table):
    health: SomeAmount
    radius: Annotated[float, Meta(ge=0.125, le=2)]
    # Faster than this, a unit could cross a wall within one game loop.
    speed: Annotated[float, Meta(ge=0, le=12)]
    shield: Amount = 0
    armour: Amount = 0
    regeneration: Amount = 0
    acceleration: SomeAmount = 1000
    moves: Moves = "walking"
    traits: tuple[Trait, ...] = ()
    cooldown_scale: SomeAmount = 15
    weapon: Weapon | None = None
    healing: Healing | None = None

    def __post_init__(self) -> None:
        if (self.weapon is None) == (self.healing is None):
            raise ValueError("A unit needs either `weapon` or `healing`")
