"""Metrics as a table in a text file."""

import csv
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.loggers.dummy import DummyExperiment
from torchere.loggers.values import readable
from torchere.loggers.versioned import VersionedLogger, open_text, write_yaml
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system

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

    def log_hparams(self, params: Mapping[str, Any]) -> None:
        self.hparams |= readable(params)
        with open_text(self.log_dir, self.NAME_HPARAMS_FILE, "w") as file:
            write_yaml(self.hparams, file)

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        row = {_column(name): _cell(value) for name, value in metrics_dict.items()}
        self.metrics.append(row | {"step": self._logged if step is None else step})
        self._logged += 1

    def save(self) -> None:
        if not self.metrics:
            return
        system, path = file_system(self.metrics_file_path)
        table = partial(open_text, *os.path.split(self.metrics_file_path))
        columns, earlier = [], []
        names = {name for row in self.metrics for name in row}
        if system.exists(path):
            with table("r") as file:
                reader = csv.DictReader(file)
                columns = list(reader.fieldnames or ())
                earlier = [] if names <= set(columns) else list(reader)
        if names <= set(columns):
            with table("a") as file:
                csv.DictWriter(file, columns).writerows(self.metrics)
        else:  # A new column: write the table anew beside the old one, which a crash must not cost.
            columns = sorted(names.union(columns))
            with open_text(*os.path.split(f"{self.metrics_file_path}.partial"), "w") as file:
                writer = csv.DictWriter(file, columns)
                writer.writeheader()
                writer.writerows(earlier + self.metrics)
            system.mv(f"{path}.partial", path)
        self.metrics, self.metrics_keys = [], columns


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
        if len(writer.metrics) >= period or (step is not None and (step + 1) % period == 0):
            self.save()

    def save(self) -> None:
        if self._experiment is not None:
            self._experiment.save()
