"""Prints lines and tables, with control characters escaped."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any


def print_fields(value: dict[str, Any]) -> None:
    for name, item in value.items():
        print_line(f"{name}: {item}")


def format_percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{fraction:.1%}"


def _escape_control_characters(text: str) -> str:
    """Prevents a file name from sending escape sequences to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def print_line(text: str) -> None:
    print(_escape_control_characters(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(
            *(Text("–" if cell is None else _escape_control_characters(str(cell))) for cell in row)
        )
    Console(width=None if sys.stdout.isatty() else 250).print(table)
