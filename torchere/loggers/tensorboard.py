"""Metrics as TensorBoard's event files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchere import argument_checks as check
from torchere.batches.nesting import move_to_device
from torchere.errors import ConfigurationError, warn
from torchere.loggers.dummy import DummyExperiment
from torchere.loggers.values import Params, as_dict, flattened, readable
from torchere.loggers.versioned import VersionedLogger
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system

if TYPE_CHECKING:
    from torchere.data.sampler_sharding import Ranks

_WRITER_OPTIONS: dict[str, Callable[..., Any]] = {
    "comment": partial(check.text, optional=True),
    "filename_suffix": check.text,
    "flush_secs": partial(check.real_number, least=0),
    "max_queue": check.whole_number,
    "purge_step": partial(check.whole_number, optional=True),
}


class TensorBoardLogger(VersionedLogger):
    """``experiment`` is torch's ``SummaryWriter``, which gets the other keywords. On other ranks it does nothing.

    TensorBoard shows hyperparameters only beside a metric, so ``default_hp_metric`` logs ``hp_metric`` as -1.
    ``log_graph`` draws the module's graph for its ``example_input_array``.
    """

    def __init__(
        self,
        save_dir: Location,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: Location | None = None,
        **writer_options: Any,
    ) -> None:
        if not self.is_available():
            raise ConfigurationError(
                "TensorBoardLogger needs tensorboard. Run pip install tensorboard, or use CSVLogger."
            )
        super().__init__(save_dir, name, version, prefix)
        self._sub_dir: Location | None = check.path(self, "sub_dir", sub_dir, optional=True)
        self._draws_graph = check.flag(self, "log_graph", log_graph)
        self._default_metrics = {"hp_metric": -1.0} if check.flag(self, "default_hp_metric", default_hp_metric) else {}
        self._writer_options = writer_options  # The CLI follows this assignment to find SummaryWriter's arguments.
        writer_options |= {key: self._checked_option(key, value) for key, value in writer_options.items()}
        self._writer: Any = None

    def _checked_option(self, name: str, value: Any) -> Any:
        if name not in _WRITER_OPTIONS:
            check.reject(self, name, value, f"there is no such argument. Choose from {', '.join(_WRITER_OPTIONS)}.")
        return _WRITER_OPTIONS[name](self, name, value)

    @property
    def sub_dir(self) -> Location | None:
        return self._sub_dir

    @sub_dir.setter
    def sub_dir(self, folder: Location | None) -> None:
        self._sub_dir = check.path(self, "sub_dir", folder, optional=True)
        self._close_writer()

    def _leave_folder(self) -> None:
        self._close_writer()
        super()._leave_folder()

    @staticmethod
    def is_available() -> bool:
        return find_spec("tensorboard") is not None

    @property
    def hparams(self) -> dict[str, Any]:
        """All that were logged, as ``hparams.yaml`` has them."""
        return self._hparams

    @hparams.setter
    def hparams(self, params: Params) -> None:
        self._hparams = readable(as_dict(params))

    @property
    def root_dir(self) -> str:
        return os.path.expandvars(super().root_dir)

    @property
    def version_dir(self) -> str:
        return os.path.expandvars(super().version_dir)

    @property
    def log_dir(self) -> str:
        return os.path.join(self.version_dir, os.path.expandvars(self.sub_dir)) if self.sub_dir else self.version_dir

    @property
    def experiment(self) -> Any:
        if not self.writes:
            return DummyExperiment()
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self.claim_folder()
            self._writer = SummaryWriter(self.log_dir, **self._writer_options)
        return self._writer

    def open(self, ranks: Ranks) -> None:
        super().open(ranks)
        system, path = file_system(os.path.join(self.log_dir, self.NAME_HPARAMS_FILE))
        if not system.exists(path):
            super().log_hyperparams({})

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """A value that is a dict of numbers gives one chart with several curves."""
        writer = self.experiment
        for name, value in metrics.items():
            if isinstance(value, Mapping):
                writer.add_scalars(self.prefixed(name), {key: _number(name, v) for key, v in value.items()}, step)
            else:
                writer.add_scalar(self.prefixed(name), _number(name, value), step)

    def log_hyperparams(self, params: Params = None, metrics: Any = None, step: int | None = None) -> None:
        """``metrics`` are those to show beside them: a dict, or the value of ``hp_metric``."""
        super().log_hyperparams(params)
        metrics = self._default_metrics if metrics is None else metrics
        metrics = dict(metrics) if isinstance(metrics, Mapping) else {"hp_metric": metrics}
        if self.writes and metrics:
            from torch.utils.tensorboard.summary import hparams

            self.log_metrics(metrics, step or 0)
            columns = {name: _hparam(value) for name, value in flattened(as_dict(params))}
            for summary in hparams(columns, metrics):  # add_hparams opens a new run.
                self.experiment.file_writer.add_summary(summary, step)

    def log_graph(self, model: nn.Module, input_array: Any = None) -> None:
        if not self._draws_graph or not self.writes:
            return
        example = getattr(model, "example_input_array", None) if input_array is None else input_array
        if isinstance(example, (Tensor, tuple, list)):
            from torchere.export import readable_by_jit

            with readable_by_jit(model):  # type: ignore[arg-type]
                self.experiment.add_graph(model, move_to_device(example, next(model.parameters()).device))
        else:
            warn(
                f"log_graph=True draws no graph from an input that is {type(example).__name__}. Set "
                "self.example_input_array to a tensor, or to a tuple of the arguments of forward."
            )

    def save(self) -> None:
        if self._writer:
            self._writer.flush()

    def finalize(self, status: str) -> None:
        self.save()
        self._close_writer()

    def _close_writer(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writer": None}


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigurationError(
            f"The metric {name!r} is {value!r}, and not one number. Log other values through logger.experiment."
        ) from error


def _hparam(value: Any) -> Any:
    plain = readable(value)
    return plain if isinstance(plain, (bool, int, float)) else str(plain)
