"""Printing for people: tables, and text that a user supplied."""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any


def printable(text: str) -> str:
    """Control characters are shown, not obeyed."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def is_notebook() -> bool:
    streams = sys.modules.get("ipykernel.iostream")
    return streams is not None and isinstance(sys.stdout, streams.OutStream)


def open_console() -> Any:
    """A rich console on standard output that reads no markup into what it prints."""
    from rich.console import Console  # Imported late: it is slow, and a quiet run needs none of it.

    # A notebook gets plain text, which is all that reaches it from a forked rank.
    options: dict[str, Any] = {"force_terminal": False} if is_notebook() else {}
    console = Console(markup=False, highlight=False, emoji=False, force_jupyter=False, **options)
    if not console.is_terminal:
        console.width = 1000  # A log file has no right edge to cut at.
    return console


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[int]) -> None:
    from rich import box
    from rich.table import Table

    console = open_console()
    table = Table(
        box=box.SIMPLE_HEAD if console.is_terminal else None,
        show_edge=False,
        pad_edge=False,
    )
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)
