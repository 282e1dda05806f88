"""Classes whose first arguments are others in Lightning's Fabric than beside its Trainer."""

from collections.abc import Callable
from typing import Any

from torchere import loggers, strategies
from torchere.plugins.io.base import Location


class CSVLogger(loggers.CSVLogger):
    def __init__(self, root_dir: Location, *args: Any, **kwargs: Any) -> None:
        super().__init__(root_dir, *args, **kwargs)


class TensorBoardLogger(loggers.TensorBoardLogger):
    def __init__(
        self,
        root_dir: Location,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(root_dir, name, version, False, *args, **kwargs)


class ModelParallelStrategy(strategies.ModelParallelStrategy):
    def __init__(self, parallelize_fn: Callable[[Any, Any], Any], *args: Any, **kwargs: Any) -> None:
        kwargs["parallelize_fn"] = parallelize_fn
        super().__init__(*args, **kwargs)
