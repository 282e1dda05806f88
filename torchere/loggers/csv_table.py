"""Adding rows to a CSV file, so that it holds only whole rows whatever happens to the writer."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

from torchere.plugins.io.files import file_system, is_remote, write_bytes

Rows = Sequence[Mapping[str, Any]]


class Table:
    """A local file is appended to. Buckets cannot do that, so a remote one is written whole from a copy in memory."""

    def __init__(self) -> None:
        self._copy = b""
        self._own_versions: set[tuple[str, int]] = set()
        """The path and size of the copy, and of each upload since that seemed to fail but may have arrived."""

    def add(self, path: str, rows: Rows) -> list[str]:
        """Add all of the rows, or raise and add none. Returns the columns."""
        system, inner = file_system(path)
        return self._add_remotely(system, inner, rows) if is_remote(system) else _add_locally(system, inner, rows)

    def _add_remotely(self, system: Any, path: str, rows: Rows) -> list[str]:
        try:
            if (version := (path, system.size(path))) not in self._own_versions:  # Another process has written it.
                self._copy, self._own_versions = system.cat_file(path), {version}
        except FileNotFoundError:
            self._copy, self._own_versions = b"", set()
        content, columns = _extended(self._copy, rows)
        self._own_versions.add((path, len(content)))
        write_bytes(system, path, content)
        self._copy, self._own_versions = content, {(path, len(content))}
        return columns


def _add_locally(system: Any, path: str, rows: Rows) -> list[str]:
    content = b""
    if os.path.exists(path):
        with open(path, "rb") as file:
            columns = _columns_of(file)
            if columns and _names_in(rows) <= set(columns) and _ends_with_whole_row(file):
                _append(path, _as_csv(columns, rows))
                return columns
            file.seek(0)
            content = file.read()
    content, columns = _extended(content, rows)
    write_bytes(system, path, content)
    return columns


def _ends_with_whole_row(file: IO[bytes]) -> bool:
    file.seek(-1, os.SEEK_END)
    return file.read(1) == b"\n"


def _append(path: str, content: bytes) -> None:
    """Unbuffered, so that the rows go out in one system call, and a kill comes before or after them."""
    with open(path, "ab", buffering=0) as file:
        size = file.tell()
        try:
            while content:
                content = content[file.write(content) :]
        except BaseException:  # A disk that fills up has taken part of a row.
            file.truncate(size)
            raise


def _extended(content: bytes, rows: Rows) -> tuple[bytes, list[str]]:
    """A table's content with the rows added, and its columns."""
    content = content[: content.rfind(b"\n") + 1]  # A crash may have cut the last row short, and so its last number.
    columns = _columns_of(io.BytesIO(content))
    if columns and _names_in(rows) <= set(columns):
        return content + _as_csv(columns, rows), columns
    earlier = csv.DictReader(io.StringIO(content.decode(), newline=""))
    columns = sorted(_names_in(rows).union(columns))
    header = {name: name for name in columns}
    return _as_csv(columns, [header, *earlier, *rows]), columns


def _columns_of(file: IO[bytes]) -> list[str]:
    return next(csv.reader(line.decode(errors="replace") for line in file), [])


def _names_in(rows: Rows) -> set[str]:
    return {name for row in rows for name in row}


def _as_csv(columns: list[str], rows: Rows) -> bytes:
    csv.DictWriter(text := io.StringIO(newline=""), columns).writerows(rows)
    return text.getvalue().encode()
