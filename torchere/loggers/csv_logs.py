"""Metrics as a table in a text file."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.loggers.csv_table import Table
from torchere.loggers.dummy import DummyExperiment
from torchere.loggers.values import readable
from torchere.loggers.versioned import VersionedLogger, write_yaml
from torchere.plugins.io.base import Location

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class ExperimentWriter:
    """The files of one ``CSVLogger`` run. ``metrics`` holds the rows that ``save`` has yet to add to the table."""

    NAME_METRICS_FILE = "metrics.csv"
    NAME_HPARAMS_FILE = VersionedLogger.NAME_HPARAMS_FILE

    def __init__(self, log_dir: Location) -> None:
        self.log_dir = os.fspath(log_dir)
        self.metrics_file_path = os.path.join(log_dir, self.NAME_METRICS_FILE)
        self.metrics: list[dict[str, Any]] = []
        self.metrics_keys: list[str] = []
        self.hparams: dict[str, Any] = {}
        self._logged = 0
        self._table = Table()
        self._rows_at_failure = 0
        """How many of ``metrics`` the latest ``save`` could not write."""

    def log_hparams(self, params: Mapping[str, Any]) -> None:
        self.hparams |= readable(params)
        write_yaml(self.hparams, os.path.join(self.log_dir, self.NAME_HPARAMS_FILE))

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        row = {_column(name): _cell(value) for name, value in metrics_dict.items()}
        self.metrics.append(row | {"step": self._logged if step is None else step})
        self._logged += 1

    def save(self) -> None:
        """If this fails, the table is as it was, and the rows wait for the next call."""
        if self.metrics:
            self._rows_at_failure = len(self.metrics)
            self.metrics_keys = self._table.add(self.metrics_file_path, self.metrics)
            self.metrics, self._rows_at_failure = [], 0


def _column(name: Any) -> str:
    return f"'{name}" if str(name).startswith(_FORMULA_STARTS) else str(name)  # A spreadsheet would run it.


def _cell(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


class CSVLogger(VersionedLogger):
    """Writes ``metrics.csv``: a row for each logged step or epoch, and a column for each name, in sorted order.

    Rows are written every ``flush_logs_every_n_steps`` steps or rows, with every checkpoint, and when the run ends.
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
        self._experiment: ExperimentWriter | None = None

    def _leave_folder(self) -> None:
        CSVLogger.save(self)
        self._experiment = None
        super()._leave_folder()

    @property
    def experiment(self) -> Any:
        """This run's ``ExperimentWriter``. On other ranks it does nothing."""
        if not self.writes:
            return DummyExperiment()
        self.claim_folder()
        if self._experiment is None or self._experiment.log_dir != os.fspath(self.log_dir):
            CSVLogger.save(self)
            self._experiment = ExperimentWriter(self.log_dir)
            self._experiment.hparams = self._hparams
        return self._experiment

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self.writes:
            return
        writer, period = self.experiment, self.flush_logs_every_n_steps
        writer.log_metrics({self.prefixed(name): value for name, value in metrics.items()}, step)
        new_rows = len(writer.metrics) - writer._rows_at_failure  # A store that is away must not hold up every step.
        if new_rows >= period or (step is not None and (step + 1) % period == 0):
            self.save()

    def save(self) -> None:
        if self._experiment is not None:
            self._experiment.save()
