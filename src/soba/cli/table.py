"""Rows of text in aligned columns."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from soba.core.text import escape_control_characters


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a heading and rows in aligned columns, with each cell escaped and on one line."""
    cells = [
        [" ".join(escape_control_characters(cell).split()) for cell in row]
        for row in (heading, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())
