"""A stand-in for NCCL. A group that asks for it gets gloo, which like NCCL then serves only device tensors."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def install() -> None:
    new_group = c10d._new_process_group_helper

    def new_group_on_gloo(size: int, rank: int, ranks: list[int], backend: str, *rest: Any, **options: Any) -> Any:
        stand_in = _stand_in_for(str(backend))
        if stand_in is None:
            return new_group(size, rank, ranks, backend, *rest, **options)
        options |= {"backend_options": None, "device_id": None}  # They are meant for NCCL.
        group, store = new_group(size, rank, ranks, stand_in, *rest, **options)
        if group in c10d._world.pg_map:  # It is not there on a rank that is no member.
            c10d._world.pg_map[group] = (backend, store)  # So that get_backend tells what was asked for.
            # torch leaves this unset once any backend plugin is registered, as importing FSDP does, and then warns.
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        return group, store

    c10d._new_process_group_helper = new_group_on_gloo
    c10d.is_nccl_available = dist.is_nccl_available = lambda: True
    c10d.default_pg_nccl_timeout = timedelta(minutes=10)  # As in a CUDA build. Without it, torch warns.
    # torch logs the version whenever a collective fails, and an error from that would hide the collective's own.
    torch.cuda.nccl.version = lambda: (2, 28, 0)


def _stand_in_for(backend: str) -> str | None:
    if backend in ("nccl", "undefined"):  # With a GPU, a group that names no backend gets NCCL.
        return "cuda:gloo"
    if "nccl" in backend:  # Such as "cpu:gloo,cuda:nccl".
        return backend.replace("nccl", "gloo")
    return None
