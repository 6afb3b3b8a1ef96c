"""Tables that read well in a terminal and in a Markdown file."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from marlkit.core.terminal import escape_control_characters


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    table, text = Table(*headings, box=box.MARKDOWN), io.StringIO()
    for row in rows:
        cells = (escape_control_characters(str(cell)) for cell in row)
        table.add_row(*(Text(cell.replace("|", r"\|")) for cell in cells))
    Console(file=text, width=1000, color_system=None).print(table)
    return text.getvalue().strip()
