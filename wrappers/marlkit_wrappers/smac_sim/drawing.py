"""A picture of a battle, with north up."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from marlkit_wrappers.smac_sim.records import FLYING, NOBODY, STRIDING, WALKING, Unit, Units
from marlkit_wrappers.smac_sim.terrain import Terrain

CELL = 20
GROUND_COLOURS = np.array([[59, 66, 82], [176, 160, 132], [243, 241, 234]], np.uint8)
"""Void, cliff and ground."""
BODIES, AIMS = ("#1f77b4", "#d62728"), ("#9cc4e4", "#f0a8a8")
HEALTH, SHIELD, ENERGY, EMPTY = "#2ca02c", "#17becf", "#9467bd", "#555555"


def draw(units: Units, terrain: Terrain, kinds: list[str]) -> NDArray[np.uint8]:
    levels = terrain.open[WALKING].astype(int) + terrain.open[STRIDING]
    image = Image.fromarray(GROUND_COLOURS[levels[::-1]].repeat(CELL, 0).repeat(CELL, 1))
    pen = ImageDraw.Draw(image)

    def place(unit: Unit) -> tuple[float, float]:
        return unit["x"] * CELL, image.height - unit["y"] * CELL

    living = np.sort(units[units["health"] > 0], order="moves")
    for unit in living[living["target"] != NOBODY]:
        if (target := units[unit["target"]])["health"] > 0:
            pen.line([place(unit), place(target)], AIMS[unit["side"]], 1 + unit["planted"])
    for unit in living:
        (x, y), radius, colour = place(unit), unit["radius"] * CELL, BODIES[unit["side"]]
        # What stands above the rest is hollow, so that it hides nothing.
        fill, ink = (colour, "white") if unit["moves"] not in (STRIDING, FLYING) else (None, colour)
        pen.ellipse([x - radius, y - radius, x + radius, y + radius], fill, colour, 2)
        pen.text((x, y), kinds[unit["kind"]][0].upper(), ink, anchor="mm", font_size=radius + 3)
    for unit in living:
        _bars(pen, unit, *place(unit))
    return np.array(image)


def _bars(pen: ImageDraw.ImageDraw, unit: Unit, x: float, y: float) -> None:
    radius = unit["radius"] * CELL
    y -= radius
    for field, colour in (("health", HEALTH), ("shield", SHIELD), ("energy", ENERGY)):
        if most := unit[f"max_{field}"]:
            pen.line([(x - radius, y), (x + radius, y)], EMPTY, 2)
            pen.line([(x - radius, y), (x + radius * (2 * unit[field] / most - 1), y)], colour, 2)
            y -= 3
