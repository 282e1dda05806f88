"""What ``torch.cuda`` expects of a CUDA build. torch's own Python code runs unchanged above it.

Most of it is passed on to the functions behind ``torch.accelerator``, which the CPU build has too.
"""

import ctypes
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import _C, cuda

_CUDA_DEVICE_TYPE = 1  # c10::DeviceType::CUDA.
_CYCLES_PER_MILLISECOND = 1e6


class Stream(torch.Stream):
    """Takes the place of ``torch.cuda.Stream``, whose base class the CPU build lacks."""

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        cuda._lazy_init()
        if identity:  # torch names an existing stream by stream_id, device_index and device_type.
            return super().__new__(cls, **identity)
        index = cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    """Takes the place of ``torch.cuda.Event``."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> "Event":
        event = super().__new__(cls, "cuda", enable_timing=enable_timing)
        # torch.Event.elapsed_time refuses a subclass as its argument, so a plain event is recorded along with this one.
        event._plain = torch.Event("cuda", enable_timing=enable_timing)
        return event

    def record(self, stream: torch.Stream | None = None) -> None:
        stream = cuda.current_stream() if stream is None else stream
        super().record(stream)
        self._plain.record(stream)

    def elapsed_time(self, end_event: "Event") -> float:
        return super().elapsed_time(end_event._plain)


class _Driver:
    """Tracks whether CUDA has started in this process. Once it has, a forked child cannot use it."""

    def __init__(self, library: ctypes.CDLL, device_count: int) -> None:
        self._library = library
        self._device_count = device_count
        self._started = False
        self._in_bad_fork = False

    def count_devices(self) -> int:
        """``torch.cuda.is_available()`` calls this, and so starts the driver. ``device_count()`` asks NVML instead."""
        self._started = True
        return self._device_count

    def init(self) -> None:
        self._started = True
        self._library.sim_hand_out_default_generators(True)
        cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(self._device_count))
        self._library.sim_hand_out_default_generators(False)

    def after_fork(self) -> None:
        if self._started:
            self._in_bad_fork = True
            self._library.sim_mark_bad_fork()

    def is_in_bad_fork(self) -> bool:
        return self._in_bad_fork


class _Runtime:
    """What ``torch.cuda.cudart()`` returns."""

    cudaMemGetInfo = staticmethod(_C._accelerator_getMemoryInfo)


def install(library: ctypes.CDLL, device_count: int) -> None:
    driver = _Driver(library, device_count)
    os.register_at_fork(after_in_child=driver.after_fork)
    for name, function in _bindings(library, driver).items():
        setattr(_C, f"_cuda_{name}", function)
    # The one typed constructor that Apex calls. Torch's own refuses in a build without CUDA.
    cuda.IntTensor = lambda values: torch.tensor(values, dtype=torch.int32, device="cuda")

    # torch.cuda chose stubs for these while it was imported.
    cuda.Stream = cuda.streams.Stream = Stream
    cuda.Event = cuda.streams.Event = Event
    cuda._cudart = _Runtime
    cuda._is_in_bad_fork = driver.is_in_bad_fork
    cuda._exchange_device = _exchange_device
    cuda._maybe_exchange_device = lambda index: _exchange_device(index)  # Dynamo needs two distinct functions.
    cuda._get_device_properties = lambda index: _device_properties(index, library.sim_device_capacity())
    cuda.graphs._cuda_isCurrentStreamCapturing = _C._cuda_isCurrentStreamCapturing

    # These would look for NVIDIA's libraries.
    cuda._device_count_nvml = lambda: device_count
    cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *label: 0
    cuda.nccl.is_available = lambda tensors: False
    torch.backends.cudnn.is_acceptable = lambda tensor: False


def _bindings(library: ctypes.CDLL, driver: _Driver) -> dict[str, Callable[..., Any]]:
    """The functions ``torch._C._cuda_*``.

    Each must be hashable, which a ctypes function is not. Otherwise ``torch._dynamo`` fails to import, and with it
    every optimizer.
    """
    return {
        "init": driver.init,
        "getDeviceCount": driver.count_devices,
        "getDevice": _C._accelerator_getDeviceIndex,
        "setDevice": _set_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": _exchange_device,
        "canDeviceAccessPeer": lambda device, peer: device != peer,
        "getArchFlags": lambda: "sm_80",
        "getCurrentStream": _current_stream_identity,
        "getCurrentRawStream": lambda index: _C._accelerator_getStream(index).stream_id,
        "getDefaultStream": lambda index: (0, index, _CUDA_DEVICE_TYPE),
        "setStream": lambda **identity: _C._accelerator_setStream(torch.Stream(**identity)),
        "isCurrentStreamCapturing": lambda: False,
        "synchronize": lambda: _C._accelerator_synchronizeDevice(cuda.current_device()),
        "sleep": lambda cycles: library.sim_device_work(cycles / _CYCLES_PER_MILLISECOND),
        "set_sync_debug_mode": lambda mode: library.sim_set_sync_debug_mode(mode),
        "get_sync_debug_mode": lambda: library.sim_get_sync_debug_mode(),
        "memoryStats": _C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": _C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
        "emptyCache": _C._accelerator_emptyCache,
        "clearCublasWorkspaces": lambda: None,
    }


def _set_device(index: int) -> None:
    cuda._lazy_init()
    _C._accelerator_setDeviceIndex(index)


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    cuda._lazy_init()
    return _C._accelerator_exchangeDevice(index)


def _current_stream_identity(index: int) -> tuple[int, int, int]:
    stream = _C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _device_properties(index: int, capacity: int) -> SimpleNamespace:
    return SimpleNamespace(
        name="Simulated GPU",
        major=8,  # The first with bfloat16.
        minor=0,
        total_memory=capacity,
        multi_processor_count=64,
        uuid=f"simulated-{index}",
        gcnArchName="",
    )
