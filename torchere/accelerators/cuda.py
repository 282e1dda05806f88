"""NVIDIA GPUs."""

import os
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from torchere.accelerators.base import Accelerator
from torchere.internals.devices import free_cublas_workspaces
from torchere.registry import Registry

# Otherwise a program's own torch.cuda.is_available() starts the driver, and ranks that a notebook forks cannot use it.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


class CUDAAccelerator(Accelerator):
    """NVIDIA GPUs, through CUDA."""

    accelerator_name = "cuda"
    device_type = "cuda"
    auto_priority = 20

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("cuda", cls)
        registry.alias("gpu", "cuda")

    @classmethod
    def auto_device_count(cls) -> int:
        return torch.cuda.device_count()  # Unlike is_available(), this leaves the process free to fork.

    def teardown(self, optimizers: Sequence[Optimizer] = ()) -> None:
        if torch.cuda.is_initialized():
            free_cublas_workspaces()
        super().teardown(optimizers)
