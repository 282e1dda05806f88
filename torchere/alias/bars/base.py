"""Lightning's ``ProgressBar``: the base of all bars, which itself draws nothing."""

import math
from abc import ABCMeta
from typing import Any

from torchere import callbacks
from torchere.module import Module
from torchere.trainer import Trainer


class _CountsAllBars(ABCMeta):
    """In Lightning every bar derives from ``ProgressBar``, and libraries look for a Trainer's bar by that.

    It is an ``ABCMeta`` so that a user's bar can derive from ``ABC`` too.
    """

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), callbacks.ProgressBar if cls is ProgressBar else cls)


class ProgressBar(callbacks.ProgressBar, metaclass=_CountsAllBars):
    """Draws nothing, since a subclass brings its own bar."""

    sanity_check_description = "Sanity Checking"
    test_description = "Testing"
    predict_description = "Predicting"

    def _begin(self, *_: Any) -> None: ...

    def get_metrics(self, trainer: Trainer, pl_module: Module) -> dict[str, Any]:
        """The loggers' version, and all that was logged with ``prog_bar=True``."""
        return get_standard_metrics(trainer) | trainer.progress_bar_metrics


def get_standard_metrics(trainer: Trainer) -> dict[str, Any]:
    """``v_num``, if a logger has a version. Of a long one, the last four characters."""
    versions = [logger.version for logger in trainer.loggers if trainer.is_global_zero]
    versions = [version for version in dict.fromkeys(versions) if version not in (None, "")]
    if len(versions) == 1 and not isinstance(versions[0], str):
        return {"v_num": versions[0]}
    return {"v_num": "_".join(map(str, versions))[-4:]} if versions else {}


def finite(total: float) -> float | None:
    """Both tqdm and rich take None for a length that is not known."""
    return total if math.isfinite(total) else None
