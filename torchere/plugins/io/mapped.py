"""Checkpoints whose tensors stay in their file, memory-mapped, until they are needed.

A mapped tensor takes no memory, but it is good only as long as its file is: reading one after the file was written
over kills the process. So only code that is known not to keep such a tensor may ``borrow`` one. All other code, and
that includes every hook, gets tensors that have been copied into memory.
"""

import copy
import ctypes
import mmap
import os
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.batches.nesting import tensors_in
from torchere.internals.optimizers import has_load_pre_hooks
from torchere.plugins.io import stored

F = TypeVar("F", bound=Callable[..., Any])

_may_map: ContextVar[bool] = ContextVar("may_map", default=False)
_mapped_storages: WeakSet[torch.UntypedStorage] = WeakSet()


def load_lazily(load: Callable[[], Any]) -> Any:
    """What ``load`` returns, as a ``LazyCheckpoint``. ``TorchCheckpointIO`` maps a file only within this call."""
    token = _may_map.set(True)
    try:
        loaded = load()
    finally:
        _may_map.reset(token)
    if isinstance(loaded, dict):
        return LazyCheckpoint(loaded)
    copy_into_memory(loaded)
    return loaded


def is_loading_lazily() -> bool:
    return _may_map.get()


def try_to_map(path: str, weights_only: bool) -> dict[str, Any] | None:
    """The contents of a local file, mapped. None if it has to be read in the ordinary way."""
    if not _may_map.get():
        return None
    try:
        before = os.stat(path)
        with zipfile.ZipFile(path) as archive:  # torch's legacy format is no zip file.
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                return None  # torch would take the compressed bytes for the tensors' values.
        loaded: dict[str, Any] = torch.load(path, "cpu", weights_only=weights_only, mmap=True)
        if not os.path.samestat(before, os.stat(path)):  # torch opens the path twice, and may have got two files.
            return None
        dense: dict[int, Any] = {
            id(tensor): tensor for tensor in tensors_in(loaded) if _is_dense(tensor) and not vars(tensor)
        }
        _mapped_storages.update(tensor.untyped_storage() for tensor in dense.values())
        # All else is copied now, because copy_into_memory could not reach the tensors inside it later.
        return copy.deepcopy(loaded, dense)
    except Exception:  # Some file systems cannot map. If the file is at fault, reading it will say so.
        return None


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_quantized and not tensor.is_nested
    return is_plain and tensor.layout is torch.strided and tensor.is_cpu


def is_mapped(tensor: Tensor) -> bool:
    return _is_dense(tensor) and tensor.untyped_storage() in _mapped_storages


def release_pages(tensor: Tensor) -> None:
    """The pages of a mapped tensor that have been read would go on counting as this process's memory."""
    if sys.platform == "linux" and sys.byteorder == "little" and is_mapped(tensor):  # Else torch may have changed them.
        storage = tensor.untyped_storage()
        start = storage.data_ptr() - storage.data_ptr() % mmap.PAGESIZE
        length = storage.data_ptr() + storage.nbytes() - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def copy_into_memory(value: Any) -> None:
    """Give each mapped or stored tensor in ``value`` memory of its own, in place. Shared storages stay shared."""
    stored.load_all(value)
    copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    for tensor in filter(is_mapped, tensors_in(value)):
        if (storage := tensor.untyped_storage()) not in copies:
            copies[storage] = storage.clone()
        with torch.no_grad():
            tensor.set_(copies[storage], tensor.storage_offset(), tensor.shape, tensor.stride())


class LazyCheckpoint(dict[str, Any]):
    """A checkpoint that copies the tensors of an entry into memory when the entry is read."""

    def __getitem__(self, key: str) -> Any:
        copy_into_memory(holder := [super().__getitem__(key)])  # The entry itself may be replaced.
        self[key] = holder[0]
        return holder[0]

    def __iter__(self) -> Iterator[str]:
        """Without this override, ``dict(checkpoint)``, ``copy()`` and ``|`` would bypass ``__getitem__``."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        """If a hook saves the checkpoint again, the file must not name this class."""
        return OrderedDict, (), None, None, iter(self.items())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def popitem(self) -> tuple[str, Any]:
        if self:
            self.get(next(reversed(self)))
        return super().popitem()

    def values(self) -> Any:
        copy_into_memory(entries := dict(super().items()))
        self.update(entries)
        return super().values()

    def items(self) -> Any:
        self.values()
        return super().items()


def borrow(checkpoint: dict[str, Any], key: str) -> Any:
    """An entry whose tensors may still be mapped. The caller must copy those that it keeps."""
    return dict.__getitem__(checkpoint, key)


def call_hook(hook: Callable[[dict[str, Any]], Any], checkpoint: dict[str, Any]) -> None:
    """If the hook keeps the checkpoint itself, to read it later, all of it is copied into memory now."""
    references = sys.getrefcount(checkpoint)
    hook(checkpoint)
    if sys.getrefcount(checkpoint) > references:
        copy_into_memory(checkpoint)


def takes_mapped_tensors(method: F) -> F:
    """Marks a method that copies what it keeps of its arguments. A subclass's override does not inherit the mark."""
    vars(method)["takes_mapped_tensors"] = True
    return method


def may_lend_to(method: Callable[..., Any]) -> bool:
    return hasattr(method, "takes_mapped_tensors")


def entry_for(method: Callable[..., Any], checkpoint: dict[str, Any], key: str) -> Any:
    """The entry to pass to ``method``: still mapped if the method is marked as taking that, and else in memory."""
    return borrow(checkpoint, key) if may_lend_to(method) else checkpoint[key]


def load_into_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """``optimizer.load_state_dict(state)``, for a state that may be mapped.

    torch's own method copies tensors straight to their parameter's device, and keeps those that are there already.
    """
    is_torchs_own = getattr(optimizer.load_state_dict, "__func__", None) is Optimizer.load_state_dict
    if not is_torchs_own or has_load_pre_hooks(optimizer):
        copy_into_memory(state)
    optimizer.load_state_dict(state)
    copy_into_memory([list(optimizer.state.values()), optimizer.param_groups])
