"""Printing for people: tables, and text that a user supplied."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any


def printable(text: str) -> str:
    """Control characters are shown, not obeyed."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def open_console() -> Any:
    """A rich console on standard output that reads no markup into what it prints."""
    from rich.console import Console  # Imported late: it is slow, and a quiet run needs none of it.

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal and not console.is_jupyter:
        console.width = 1000  # A log file has no right edge to cut at.
    return console


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[int]) -> None:
    from rich import box
    from rich.table import Table

    console = open_console()
    table = Table(
        box=box.SIMPLE_HEAD if console.is_terminal or console.is_jupyter else None,
        show_edge=False,
        pad_edge=False,
    )
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)
