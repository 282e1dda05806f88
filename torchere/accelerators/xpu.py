"""Intel's GPUs. This has never run on one."""

import torch

from torchere.accelerators.base import Accelerator


class XPUAccelerator(Accelerator):
    """Intel's GPUs, through XPU."""

    accelerator_name = "xpu"
    device_type = "xpu"
    auto_priority = None  # Until it has run on one, accelerator="auto" stays on the CPU.

    @classmethod
    def auto_device_count(cls) -> int:
        return torch.xpu.device_count()
