"""The private functions of CUDA and XLA devices."""

import torch


def free_cublas_workspaces() -> None:
    """Tens of MiB for each stream and thread that multiplied matrices, which ``empty_cache`` does not free."""
    torch._C._cuda_clearCublasWorkspaces()


def count_tpu_chips() -> int:
    """On this host. torch_xla's other ways to tell start its runtime, or ask a cloud's metadata server."""
    from torch_xla._internal import tpu

    return int(tpu.num_available_chips())
