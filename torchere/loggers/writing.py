"""Handing values to loggers."""

import inspect
from collections.abc import Iterable, Mapping

from torchere.hooks import overrides
from torchere.loggers.base import Logger
from torchere.loggers.csv_logs import CSVLogger
from torchere.loggers.tensorboard import TensorBoardLogger


def write_metrics(loggers: Iterable[Logger], metrics: Mapping[str, float], step: int) -> None:
    """Each logger gets a dict of its own, which it may keep or change."""
    for logger in loggers:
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
        logger.save()
