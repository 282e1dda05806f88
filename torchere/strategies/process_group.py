"""Joining the process group, once for the life of the process, and the ranks' small talk within it.

Gradients and users' tensors travel on the default group. Everything else goes through a gloo group
on the CPU, so that agreeing on a number never waits for a GPU.
"""

import atexit
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchere.errors import ConfigurationError, LostContact, RankError
from torchere.plugins.environments import ClusterEnvironment
from torchere.strategies import trail
from torchere.strategies.graphs import fingerprint, is_unanimous

T = TypeVar("T")

_MAX_NUMBERS = 6
_NO_TIMEOUT = timedelta(days=20)  # Still fits gloo's 32 bits of milliseconds.
_LOST_CONTACT = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")

_groups: dict[str, Any] = {}
_is_abandoned = False


def join(environment: ClusterEnvironment, backend: str, timeout: timedelta) -> None:
    """Start the default group, or adopt the one that exists."""
    rank, world_size = environment.global_rank(), environment.world_size()
    starts_group = not dist.is_initialized()
    if starts_group:
        store = environment.create_store(timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    elif (dist.get_rank(), dist.get_world_size()) != (rank, world_size):
        raise ConfigurationError(
            f"This process is already rank {dist.get_rank()} of {dist.get_world_size()}, and stays so until it "
            f"exits, but this Trainer would make it rank {rank} of {world_size}. Use the same devices and "
            "num_nodes in every Trainer of a program."
        )
    if _groups.get("default") is not dist.group.WORLD:
        _groups.clear()
        _groups.update(default=dist.group.WORLD, host=dist.new_group(backend="gloo", timeout=timeout))
    if starts_group:
        _share_threads()
        atexit.register(_leave_at_exit)


def has_joined() -> bool:
    """Whether this process has ever met the other ranks."""
    return bool(_groups)


def is_lost_contact(error: BaseException) -> bool:
    """Whether this is only what a collective raises once another rank is gone."""
    is_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    is_known = isinstance(error, (dist.DistNetworkError, LostContact))
    return is_known or (is_gloo and any(text in str(error) for text in _LOST_CONTACT))


def abandon() -> None:
    """This rank has failed alone. If its program catches that and goes on, it must not be taken for the others' run."""
    global _is_abandoned
    _is_abandoned = True


def check_usable() -> None:
    if _is_abandoned:
        raise LostContact("An earlier run failed on only some ranks, which ends the job. Start it again.")


def leave() -> None:
    """Close this rank's connections, so that no other rank waits for it."""
    _groups.update(dict.fromkeys(_groups))
    if dist.is_initialized():
        dist.destroy_process_group()


def _leave_at_exit() -> None:
    """A gloo thread that still holds a tensor when Python shuts down aborts the process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(4 if hasattr(sys, "last_value") else 0)  # After a failure, NCCL may wait for ever for the others.
    leave()
    signal.alarm(0)
    time.sleep(0.05)  # For the threads of a group that something else keeps alive.


def _share_threads() -> None:
    """Ranks that may run on the same cores divide them, unless the user has chosen a number."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    place = (socket.gethostname(), cores)
    sharers = gather_objects(place, "joining").count(place)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // sharers))


def meet(purpose: str, numbers: Sequence[float] = ()) -> list[float]:
    """Wait for all ranks and sum ``numbers``. If they came for different purposes, all raise.

    Every collective of ours starts here, so a rank that calls one alone gets an error, not another's data.
    """
    if len(numbers) > _MAX_NUMBERS:
        return meet(purpose, numbers[:_MAX_NUMBERS]) + meet(purpose, numbers[_MAX_NUMBERS:])
    mine = fingerprint(purpose)
    padding = [0] * (_MAX_NUMBERS - len(numbers))
    message = torch.tensor([*mine, *numbers, *padding], dtype=torch.float64, device="cpu")
    check_usable()
    trail.note(purpose)
    try:
        dist.all_reduce(message, group=_groups["host"])
    except RuntimeError as error:
        if not is_lost_contact(error):
            raise
        raise LostContact(
            f"Rank {dist.get_rank()} is at {purpose!r}, but another rank has ended. If it did not fail, this is code "
            "that only some ranks run: collectives and trainer.save_checkpoint() must be called by all."
        ) from None
    trail.end_meeting()
    tags, squares, *sums = message.tolist()
    if not is_unanimous(mine, (tags, squares), dist.get_world_size()):
        purposes = _gather(purpose)
        raise RankError(trail.describe({purposes.index(other): other for other in purposes}))
    return sums[: len(numbers)]


def gather_objects(obj: T, purpose: str) -> list[T]:
    is_empty = type(obj) in (dict, list, set) and not obj
    (empty_ranks,) = meet(purpose, [is_empty])
    return [obj] * dist.get_world_size() if empty_ranks == dist.get_world_size() else _gather(obj)


def _gather(obj: T) -> list[T]:
    gathered = [obj] * dist.get_world_size()
    dist.all_gather_object(gathered, obj, group=_groups["host"])
    return gathered


def gather_on_rank_zero(obj: T) -> list[T] | None:
    meet("gathering on rank 0")
    gathered = [obj] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(obj, gathered, dst=0, group=_groups["host"])
    return gathered


def broadcast_object(obj: T, src: int) -> T:
    meet("broadcast")
    box = [obj]
    dist.broadcast_object_list(box, src, group=_groups["host"])
    return box[0]


def host_group() -> Any:
    return _groups["host"]


def sharding_mesh(device: torch.device, backend: str, timeout: timedelta) -> Any:
    """A group of its own for sharded tensors, which also serves those that are offloaded to the host."""
    if (key := f"shards on {device.type}") not in _groups:
        backends = backend if backend == "gloo" or ":" in backend else f"cpu:gloo,{device.type}:{backend}"
        _groups[key] = dist.DeviceMesh.from_group(dist.new_group(backend=backends, timeout=timeout), device.type)
    return _groups[key]


def patient_group() -> Any:
    """A group without the usual timeout. All ranks must ask for it before any starts its long task."""
    if "patient" not in _groups:
        _groups["patient"] = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
    return _groups["patient"]
