"""Where the Trainer keeps its optimizers and schedulers, which users' code may replace between steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

_NAMES = ("optimizers", "lr_scheduler_configs")


class OptimizerLists:
    """``holder`` is the one object whose ``optimizers`` and ``lr_scheduler_configs`` count."""

    def __init__(self) -> None:
        self.holder: Any = SimpleNamespace(optimizers=[], lr_scheduler_configs=[])

    @contextmanager
    def held_by(self, strategy: Any) -> Iterator[None]:
        """Programs written for Lightning also assign ``trainer.strategy.optimizers``, which must have the same effect.

        A training type that has such attributes of its own keeps them.
        """
        if any(hasattr(strategy, name) for name in _NAMES):
            yield
            return
        vars(strategy).update(vars(self.holder))
        self.holder = strategy
        try:
            yield
        finally:
            self.holder = SimpleNamespace(**{name: vars(strategy).pop(name) for name in _NAMES})
