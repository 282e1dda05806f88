"""Running code on the first rank alone."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch.distributed as dist

from torchere.launcher_variables import launchers_rank

P = ParamSpec("P")
T = TypeVar("T")


class _RankZeroOnly:
    """Decorates a function so that other ranks skip it and get ``default``."""

    @property
    def rank(self) -> int:
        """This process's global rank. Before the ranks have met, it is what their launcher says."""
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank()
        return launchers_rank()

    def __call__(self, function: Callable[P, T], default: T | None = None) -> Callable[P, T | None]:
        @functools.wraps(function)
        def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
            return function(*args, **kwargs) if self.rank == 0 else default

        return on_rank_zero


rank_zero_only = _RankZeroOnly()
