"""The private functions of ``torch.distributed``."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor


def default_store() -> dist.Store:
    """The key-value store of the default group, which the program may have made. No documented function returns it."""
    return dist.distributed_c10d._get_default_store()


def broadcast_in_buckets(tensors: list[Tensor], src: int, bucket_bytes: int) -> None:
    """In place, on the default group. ``dist.broadcast`` would take one collective for each tensor."""
    assert dist.group.WORLD is not None, "The default process group has not been started."
    dist._broadcast_coalesced(dist.group.WORLD, tensors, bucket_bytes, src)
