"""An accelerator: a CPU that treats denormal numbers as 0.

Weights and moments that decay towards 0 pass through the denormals, on which many processors are far slower.
"""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

import torchere as pl


@pl.StrategyRegistry.register("cpu-flush", description="the CPU, with denormal numbers flushed to 0")
class FlushingCPU(pl.accelerators.CPUAccelerator):
    def setup_device(self, device: torch.device) -> None:
        if not torch.set_flush_denormal(True):
            raise pl.ConfigurationError('This processor cannot flush denormal numbers. Use accelerator="cpu".')

    def precision_alias(self, name: str) -> str:
        """The numbers of bfloat16 need no loss scaling, so here 16 means that."""
        return "bf16-mixed" if name == "16" else name

    def teardown(self, optimizers: Sequence[Optimizer] = ()) -> None:
        torch.set_flush_denormal(False)
        super().teardown(optimizers)
