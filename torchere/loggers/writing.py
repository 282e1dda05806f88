"""The Trainer's calls of loggers. One that fails costs a warning, and never a checkpoint or the run."""

import inspect
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

from torchere.errors import CheckpointError, RankError, warn
from torchere.hooks import overrides
from torchere.loggers.base import Logger
from torchere.loggers.csv_logs import CSVLogger
from torchere.loggers.tensorboard import TensorBoardLogger

_NOT_THE_LOGGERS = (CheckpointError, RankError, Warning)
"""A logger may wait for a checkpoint's write. A warning is raised only where the user has asked for that."""


class surviving_failure:
    """Turns an error of the logger into a warning: one in a run for each ``action`` and class of error."""

    def __init__(self, logger: Any, action: str) -> None:
        self._logger, self._action = logger, action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or isinstance(error, _NOT_THE_LOGGERS):
            return False
        reported = vars(self._logger).get("_reported_failures", ())
        if (failure := f"could not {self._action} ({type(error).__name__}") not in reported:
            vars(self._logger)["_reported_failures"] = (*reported, failure)
            warn(
                f"{type(self._logger).__name__} {failure}: {error}). The run goes on, and its logs may have gaps. "
                "Further errors of this kind are not shown."
            )
        return True


def write_metrics(loggers: Iterable[Logger], metrics: Mapping[str, float], step: int | None) -> None:
    """Each logger gets a dict of its own, which it may keep or change."""
    for logger in loggers:
        with surviving_failure(logger, "log metrics"):
            if _takes_lightnings_keywords(logger):
                logger.log_metrics(metrics=dict(metrics), step=step)
            else:
                logger.log_metrics(dict(metrics), step)
        save_if_users(logger)


def _takes_lightnings_keywords(logger: Logger) -> bool:
    """Lightning passes them by name, which an override with ``**kwargs`` relies on. Others may have other names."""
    try:
        if inspect.isroutine(logger.log_metrics):
            inspect.signature(logger.log_metrics).bind(metrics={}, step=0)
    except TypeError:
        return False
    return True


def save_if_users(logger: Logger) -> None:
    """A user's logger may write only in ``save``. The built-in ones choose their own moments."""
    if all(overrides(logger, "save", built_in) for built_in in (Logger, CSVLogger, TensorBoardLogger)):
        save_all([logger])


def save_all(loggers: Iterable[Logger]) -> None:
    for logger in loggers:
        with surviving_failure(logger, "save"):
            logger.save()


def finalize_all(loggers: Iterable[Logger], status: str) -> None:
    for logger in loggers:
        with surviving_failure(logger, "finish"):
            logger.finalize(status)
        vars(logger).pop("_reported_failures", None)


def state_of(logger: Logger) -> dict[str, Any]:
    with surviving_failure(logger, "give its state for a checkpoint"):
        return logger.state_dict()
    return {}
