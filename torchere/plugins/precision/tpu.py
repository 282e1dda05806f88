"""bfloat16 on XLA devices."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from torchere.errors import ConfigurationError
from torchere.plugins.precision.base import MixedPrecisionPlugin, outside_autocast
from torchere.registry import Registry


class TPUHalfPrecisionPlugin(MixedPrecisionPlugin):
    """bfloat16 autocast on XLA devices, with float32 weights."""

    precision = "bf16-mixed"
    dtype = torch.bfloat16

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("tpu-bf16", cls)

    def assign_device(self, device: torch.device) -> None:
        if device.type != "xla":
            raise ConfigurationError(
                f'precision="tpu-bf16" cannot run on the {device.type} accelerator. Use precision="bf16-mixed", '
                "which means this plugin on a TPU."
            )

    def forward_context(self) -> AbstractContextManager[Any]:
        return torch.autocast("xla", self.dtype)

    def outside_forward(self) -> AbstractContextManager[Any]:
        return outside_autocast("xla")
