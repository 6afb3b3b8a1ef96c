"""Pictures of a grid."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

FLOOR, WALL, LINES = "#f7f7f4", "#3b4252", "#d8dadf"
AGENT_COLOURS = (
    *("#d62728", "#1f77b4", "#2ca02c", "#ff7f0e", "#9467bd"),
    *("#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
)


class Canvas:
    def __init__(self, walls: NDArray[np.bool_], cell: int = 48) -> None:
        self._cell = cell
        rows, columns = walls.shape
        self._image = Image.new("RGB", (columns * cell, rows * cell))
        self._draw = ImageDraw.Draw(self._image)
        for (row, column), wall in np.ndenumerate(walls):
            self._draw.rectangle(self._box(row, column, 0), WALL if wall else FLOOR, LINES)

    def item(self, row: int, column: int, colour: str) -> None:
        self._draw.ellipse(self._box(row, column, 0.27), colour)

    def goal(self, row: int, column: int, agent: int) -> None:
        self._draw.rectangle(self._box(row, column, 0.04), None, AGENT_COLOURS[agent], 3)

    def agent(self, row: int, column: int, agent: int) -> None:
        self._draw.rounded_rectangle(self._box(row, column, 0.14), 6, AGENT_COLOURS[agent])
        centre = ((column + 0.5) * self._cell, (row + 0.5) * self._cell)
        self._draw.text(centre, str(agent), "white", anchor="mm", font_size=self._cell // 2)

    def pixels(self) -> NDArray[np.uint8]:
        return np.array(self._image)

    def _box(self, row: int, column: int, margin: float) -> list[float]:
        corners = (column + margin, row + margin, column + 1 - margin, row + 1 - margin)
        return [float(corner) * self._cell for corner in corners]
