"""Joining the process group, once for the life of the process, and exchanging numbers and objects within it.

Gradients and users' tensors travel on the default group. Everything else goes through a gloo group
on the CPU, so that agreeing on a number never waits for a GPU.
"""

import atexit
import errno
import faulthandler
import hashlib
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchere.distributed import collective_log, gloo_interface, sockets, tree
from torchere.distributed.agreement import fingerprint, is_unanimous
from torchere.errors import ConfigurationError, LostContact, RankError
from torchere.internals.distributed import default_store
from torchere.plugins.environments import ClusterEnvironment
from torchere.plugins.environments.torchelastic import without_stale_keys

T = TypeVar("T")

_MAX_NUMBERS = 6
_NO_TIMEOUT = timedelta(days=20)  # Still fits gloo's 32 bits of milliseconds.
_SECONDS_TO_LEAVE = 4  # After a failure. With the time to notice it, all ranks are gone within 10 s.
_LOST_CONTACT = (
    *("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited"),
    *("Connection timed out", "No route to host", "Network is unreachable"),
)
_TIMED_OUT = ("Timed out waiting", "Application timeout caused pair closure")

_groups: dict[str, Any] = {}
_interface: str | None = None
"""The network interface of our gloo groups, unless the user has chosen one. None leaves the choice to gloo."""
_timeout = timedelta(minutes=30)
_is_abandoned = False
_has_failed = False


def join(environment: ClusterEnvironment, backend: str, timeout: timedelta) -> None:
    """Start the default group, or adopt the one that exists."""
    try:
        if dist.is_initialized():
            _adopt(environment, timeout)
        else:
            _start(environment, backend, timeout)
    except BaseException:
        record_outcome(failed=True)
        raise


def _start(environment: ClusterEnvironment, backend: str, timeout: timedelta) -> None:
    global _interface
    rank, world_size = environment.global_rank(), environment.world_size()
    sockets.allow_enough_open_files(world_size)
    store = environment.create_store(timeout)
    _interface = gloo_interface.choose(store, environment.main_address, world_size, timeout)
    with _connecting(backend):
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    atexit.register(_leave_at_exit)
    _open_host_group(timeout)
    _share_threads(store)


def _adopt(environment: ClusterEnvironment, timeout: timedelta) -> None:
    global _interface
    rank, world_size = environment.global_rank(), environment.world_size()
    if (dist.get_rank(), dist.get_world_size()) != (rank, world_size):
        raise ConfigurationError(
            f"This process is already rank {dist.get_rank()} of {dist.get_world_size()}, and stays so until it "
            f"exits, but this Trainer would make it rank {rank} of {world_size}. Use the same devices and "
            "num_nodes in every Trainer of a program."
        )
    if _groups.get("default") is not dist.group.WORLD:
        sockets.allow_enough_open_files(world_size)
        _interface = _interface_of_adopted_group(timeout)
        _open_host_group(timeout)


def _interface_of_adopted_group(timeout: timedelta) -> str | None:
    """For a group that the program made, only the store tells where rank 0 is, and one kept in a file does not."""
    store = server = default_store()
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    if not isinstance(server, dist.TCPStore):
        return None
    store = without_stale_keys(store, dist.get_rank(), dist.get_world_size(), timeout)
    return gloo_interface.choose(store, server.host, dist.get_world_size(), timeout)


def _open_host_group(timeout: timedelta) -> None:
    global _timeout
    _timeout = timeout
    _groups.clear()
    group = _new_group("gloo", timeout)
    with _connecting("gloo"):  # Every rank talks to its neighbours in the tree, and to rank 0 in `gather_on_rank_zero`.
        tree.all_reduce(torch.zeros(1, device="cpu"), group)
        dist.gather_object(None, [None] * dist.get_world_size() if dist.get_rank() == 0 else None, 0, group)
    _groups.update(default=dist.group.WORLD, host=group)


def _new_group(backend: str, timeout: timedelta, members: list[list[int]] | None = None) -> Any:
    """A group in which gloo connects a rank to about 2 log2(W) others, and not to all.

    Those connections are made here, because waiting to connect to a rank that has died lasts the whole timeout.
    ``members`` makes several groups side by side, of which this rank gets its own.
    """
    with _connecting(backend), sockets.connecting_on_first_use():
        if members:
            group, _ = dist.new_subgroups_by_enumeration(members, timeout, backend)
        else:
            group = dist.new_group(backend=backend, timeout=timeout)
        if dist.get_backend(group) == "gloo":
            dist.barrier(group)  # With the ranks 1, 2, 4, ... places away, which serve rings and broadcasts too.
        elif "cpu:gloo" in backend:
            dist.all_reduce(torch.zeros(dist.get_world_size(), device="cpu"), group=group)
    return group


@contextmanager
def _connecting(backend: str) -> Iterator[None]:
    """Wraps the making of a group: gloo uses the chosen interface, and its failure says how to choose another."""
    with gloo_interface.using(_interface) as choice:
        try:
            yield
        except RuntimeError as error:
            if os.strerror(errno.EMFILE) in str(error):
                raise RankError(
                    f"This rank ran out of open files as it connected to the others. Raise the hard limit, "
                    f"`ulimit -Hn`, for the job. The cause: {error}"
                ) from error
            if "gloo" not in backend.lower():
                raise
            kind = LostContact if is_lost_contact(error) else RankError
            raise kind(
                f"This rank could not connect to the others through gloo. {choice}. If all ranks are running, set "
                f"{gloo_interface.VARIABLE} on each host to an interface that the other hosts can reach, as listed "
                f"by `ip address`. The cause: {error}"
            ) from error


def has_joined() -> bool:
    """Whether this process has ever met the other ranks."""
    return bool(_groups)


def group_timeout() -> timedelta:
    """That of the Trainer which joined the group. Later Trainers cannot change it."""
    return _timeout


def is_timeout(error: BaseException) -> bool:
    """Whether this is what gloo raises when a rank has not come to a collective in time."""
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _TIMED_OUT)


def is_lost_contact(error: BaseException) -> bool:
    """Whether this is only what a collective raises once another rank is gone."""
    is_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    is_known = isinstance(error, (dist.DistNetworkError, LostContact))
    return is_known or (is_gloo and any(text in str(error) for text in _LOST_CONTACT))


def abandon() -> None:
    """This rank has failed alone. If its program catches that and goes on, it must not be taken for the others' run."""
    global _is_abandoned
    _is_abandoned = True


def is_abandoned() -> bool:
    return _is_abandoned


def check_usable() -> None:
    if _is_abandoned:
        raise LostContact("An earlier run failed on only some ranks, which ends the job. Start it again.")


def record_outcome(failed: bool) -> None:
    """Whether the latest run failed on this rank, or ended well on all. That decides how long `leave` may take."""
    global _has_failed
    _has_failed = failed


def leave() -> None:
    """Close this rank's connections, so that no other rank waits for it.

    NCCL first waits for every collective under way, which is for ever if a rank is missing. So after a failure,
    the process exits with code 1 if this takes too long.
    """
    with _exiting_after(_SECONDS_TO_LEAVE) if _has_failed else nullcontext():
        _groups.update(dict.fromkeys(_groups))
        if dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def _exiting_after(seconds: float) -> Iterator[None]:
    """If the block takes longer, show where it is stuck and end the process.

    Unlike a Python thread, faulthandler's timer needs no GIL, and can be started while Python shuts down.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
            stream.flush()
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)  # sys.stderr may have no file descriptor.
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _leave_at_exit() -> None:
    """A gloo thread that still holds a tensor when Python shuts down aborts the process."""
    if hasattr(sys, "last_value"):  # The program ends on an uncaught exception, perhaps from outside any run.
        record_outcome(failed=True)
    leave()
    time.sleep(0.05)  # For the threads of a group that something else keeps alive.


def _share_threads(store: dist.Store) -> None:
    """Ranks that may run on the same cores divide them, unless the user has chosen a number."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    place = "torchere/ranks_on_" + hashlib.sha256(repr((socket.gethostname(), cores)).encode()).hexdigest()
    store.add(place, 1)
    meet("joining")
    sharers = store.add(place, 0)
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
    collective_log.note(purpose)
    try:
        tree.all_reduce(message, _groups["host"])
    except RuntimeError as error:
        if not is_lost_contact(error):
            raise
        raise LostContact(
            f"Rank {dist.get_rank()} is at {purpose!r}, but another rank has ended. If it did not fail, this is code "
            "that only some ranks run: collectives and trainer.save_checkpoint() must be called by all."
        ) from None
    collective_log.end_meeting()
    tags, squares, *sums = message.tolist()
    if not is_unanimous(mine, (tags, squares), dist.get_world_size()):
        purposes = _gather(purpose)
        raise RankError(collective_log.describe({purposes.index(other): other for other in purposes}))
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


def sharding_mesh(device: torch.device, backend: str, timeout: timedelta, axes: dict[str, int] | None = None) -> Any:
    """Groups of their own for sharded tensors, which also serve those that are offloaded to the host.

    ``axes`` gives the names and sizes of a grid, in which neighbouring ranks share a row. By default all form one row.
    """
    if (key := f"shards on {device.type} in {axes}") not in _groups:
        backends = backend if backend == "gloo" or ":" in backend else f"cpu:gloo,{device.type}:{backend}"
        if axes:
            grid = torch.arange(dist.get_world_size(), device="cpu").view(*axes.values())
            groups = [_new_group(backends, timeout, lines.tolist()) for lines in (grid.T, grid)]
            _groups[key] = dist.DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=tuple(axes))
        else:
            _groups[key] = dist.DeviceMesh.from_group(_new_group(backends, timeout), device.type)
    return _groups[key]


def patient_group() -> Any:
    """A group without the usual timeout. All ranks must ask for it before any starts its long task."""
    if "patient" not in _groups:
        _groups["patient"] = _new_group("gloo", _NO_TIMEOUT)
    collective_log.be_patient()
    return _groups["patient"]
