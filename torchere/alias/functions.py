"""Small functions that libraries import from Lightning."""

import functools
import inspect
import logging
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchere.rank_zero import rank_zero_only
from torchere.utilities import rank_zero_warn


def get_init_args(frame: FrameType) -> dict[str, Any]:
    """The arguments of the constructor that runs in ``frame``, with its further keywords and without ``self``."""
    names, _, keywords, local = inspect.getargvalues(frame)
    return {name: local[name] for name in names[1:]} | dict(local.get(keywords or "", {}))


def rank_prefixed_message(message: str, rank: int | None) -> str:
    return message if rank is None else f"[rank: {rank}] {message}"


@rank_zero_only
def rank_zero_debug(message: str, *args: Any) -> None:
    logging.getLogger("lightning.pytorch").debug(message, *args)


def rank_zero_deprecation(message: str) -> None:
    rank_zero_warn(message, DeprecationWarning)


class _NoExperiment:
    """Takes any call, and does nothing."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None

    def __getitem__(self, key: Any) -> "_NoExperiment":
        return self

    def __setitem__(self, key: Any, value: Any) -> None: ...


def rank_zero_experiment(getter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a logger's ``experiment``: only rank 0 gets the real one."""

    @functools.wraps(getter)
    def experiment(logger: Any) -> Any:
        return getter(logger) if rank_zero_only.rank == 0 else _NoExperiment()

    return experiment
