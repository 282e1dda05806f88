"""Metrics as a table in a text file."""

import csv
import os
from collections.abc import Mapping
from typing import Any

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.loggers.versioned import VersionedLogger
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system

_FILE = "metrics.csv"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class CSVLogger(VersionedLogger):
    """Writes ``metrics.csv``: a row for each logged step or epoch, and a column for each name, in sorted order.

    Rows are written in groups of ``flush_logs_every_n_steps``, with every checkpoint, and when the run ends.
    """

    flush_logs_every_n_steps: float = checked(check.real_number, least=0)

    def __init__(
        self,
        save_dir: Location,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        self.flush_logs_every_n_steps = flush_logs_every_n_steps
        self._rows: list[dict[str, Any]] = []
        self._logged = 0

    def _leave_folder(self) -> None:
        CSVLogger.save(self)
        super()._leave_folder()

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._logged = 0

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self.writes:
            return
        row = {self._column(name): value if type(value) is int else float(value) for name, value in metrics.items()}
        self._rows.append(row | {"step": self._logged if step is None else step})
        self._logged += 1
        if len(self._rows) >= self.flush_logs_every_n_steps:
            self.save()

    def _column(self, name: str) -> str:
        name = self.prefixed(name)
        return f"'{name}" if name.startswith(_FORMULA_STARTS) else name  # A spreadsheet would run it.

    def save(self) -> None:
        if not self._rows:
            return
        system, path = file_system(os.path.join(self.log_dir, _FILE))
        columns, earlier = [], []
        names = {name for row in self._rows for name in row}
        if system.exists(path):
            with self.file(_FILE, "r") as file:
                reader = csv.DictReader(file)
                columns = list(reader.fieldnames or ())
                earlier = [] if names <= set(columns) else list(reader)
        if names <= set(columns):
            with self.file(_FILE, "a") as file:
                csv.DictWriter(file, columns).writerows(self._rows)
        else:  # A new column: write the table anew beside the old one, which a crash must not cost.
            with self.file(f"{_FILE}.partial", "w") as file:
                writer = csv.DictWriter(file, sorted(names.union(columns)))
                writer.writeheader()
                writer.writerows(earlier + self._rows)
            system.mv(f"{path}.partial", path)
        self._rows = []
