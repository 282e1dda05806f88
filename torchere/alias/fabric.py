"""Classes that take other arguments in Lightning's Fabric than beside its Trainer.

They have names of their own, since a config that gives a short name must find only one class of it.
"""

from collections.abc import Callable
from typing import Any

from torchere import loggers, strategies
from torchere.callbacks.peak_flops import get_available_flops
from torchere.callbacks.throughput_window import Throughput
from torchere.fabric import Fabric
from torchere.plugins.io.base import Location


class FabricCSVLogger(loggers.CSVLogger):
    def __init__(self, root_dir: Location, *args: Any, **kwargs: Any) -> None:
        super().__init__(root_dir, *args, **kwargs)


class FabricTensorBoardLogger(loggers.TensorBoardLogger):
    def __init__(
        self,
        root_dir: Location,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(root_dir, name, version, False, *args, **kwargs)


class FabricModelParallelStrategy(strategies.ModelParallelStrategy):
    def __init__(self, parallelize_fn: Callable[[Any, Any], Any], *args: Any, **kwargs: Any) -> None:
        kwargs["parallelize_fn"] = parallelize_fn
        super().__init__(*args, **kwargs)


class FabricThroughputMonitor(Throughput):
    """Knows the device's peak and the number of ranks from the Fabric, and logs through it."""

    def __init__(self, fabric: Fabric, **options: Any) -> None:
        peak = get_available_flops(fabric.device, fabric.strategy.compute_dtype)
        super().__init__(peak, fabric.strategy.data_parallel_size, **options)
        self._fabric, self.step = fabric, -1

    def compute_and_log(self, step: int | None = None) -> dict[str, float]:
        """Without ``step``, at the one after the last."""
        self.step = self.step + 1 if step is None else step
        self._fabric.log_dict(rates := self.compute(), self.step)
        return rates
