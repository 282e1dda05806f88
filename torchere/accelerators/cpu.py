"""The host."""

from torchere.accelerators.base import Accelerator


class CPUAccelerator(Accelerator):
    """The CPU, where devices=N means N replicas or ranks."""

    accelerator_name = "cpu"
    auto_priority = 0
