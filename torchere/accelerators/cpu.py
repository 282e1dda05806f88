"""The host."""

from importlib.util import find_spec
from typing import Any

import torch

from torchere.accelerators.base import Accelerator
from torchere.errors import ConfigurationError


class CPUAccelerator(Accelerator):
    """The CPU, where devices=N means N replicas or ranks."""

    accelerator_name = "cpu"
    auto_priority = 0

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """Those of the whole machine, in percent."""
        if find_spec("psutil") is None:
            raise ConfigurationError("The CPU's statistics need psutil. Run pip install psutil.")
        import psutil

        return {
            "cpu_percent": psutil.cpu_percent(),
            "cpu_vm_percent": psutil.virtual_memory().percent,
            "cpu_swap_percent": psutil.swap_memory().percent,
        }
