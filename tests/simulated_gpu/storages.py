"""Making and resizing a device's ``UntypedStorage``, which the CPU build leaves out.

``torch.load``, ``copy.deepcopy`` and FSDP need both.
"""

import ctypes
from typing import Any

import torch
from torch import UntypedStorage


def install(library: ctypes.CDLL) -> None:
    new_on_host, resize_on_host = UntypedStorage.__new__, UntypedStorage.resize_

    def new(cls: type[UntypedStorage], *arguments: Any, **options: Any) -> UntypedStorage:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return new_on_host(cls, *arguments, **options)
        size_or_bytes = arguments[0] if arguments else 0
        make = torch.empty if isinstance(size_or_bytes, int) else torch.tensor
        return make(size_or_bytes, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(storage: UntypedStorage, size: int) -> UntypedStorage:
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        if size < 0:
            raise RuntimeError(f"A storage cannot be resized to {size} bytes.")
        if error := library.sim_resize_storage(storage._cdata, size):
            raise (torch.OutOfMemoryError if b"out of memory" in error else RuntimeError)(error.decode())
        return storage

    UntypedStorage.__new__, UntypedStorage.resize_ = new, resize_
