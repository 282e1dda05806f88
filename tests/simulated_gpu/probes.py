"""What a test can ask the simulated GPU: its races, the host's waits, the copies, and the virtual time."""

import atexit
import ctypes
import os
import sys
from typing import NamedTuple

from simulated_gpu.library import CopyListener, RaceListener, WaitListener

RACE_PREFIX = "Simulated GPU, race seen at "


class Race(NamedTuple):
    kind: str  # "order", "reuse" or "pinned".
    text: str
    place: str  # The line that led to it, such as "train.py:12", or "backward" on one of autograd's threads.


class Wait(NamedTuple):
    cause: str
    drains: bool  # Whether it left the current stream with nothing to do.
    place: str


class Copy(NamedTuple):
    direction: str  # "to device" or "to host".
    how: str  # "asynchronous", "pageable" or "blocking".
    bytes: int
    place: str


_library: ctypes.CDLL | None = None
_races: list[Race] = []
_waits: list[Wait] = []
_copies: list[Copy] = []


def is_active() -> bool:
    """Whether this process has the simulated devices. It gets them when it imports torch."""
    return _library is not None


def races() -> list[Race]:
    """Each distinct race since ``reset``. Without the simulator there are none."""
    if _library is not None:
        _library.sim_check_pending_copies()
    return list(_races)


def host_waits(only_draining: bool = True) -> list[Wait]:
    """The host's waits since ``reset``. By default, only those that left the current stream with nothing to do."""
    _active_library()
    return [wait for wait in _waits if wait.drains or not only_draining]


def copies() -> list[Copy]:
    """The copies between the host and a device since ``reset``."""
    _active_library()
    return list(_copies)


def reset() -> None:
    """Forget the races, waits and copies so far."""
    if _library is not None:
        _library.sim_check_pending_copies()  # Or a write to pinned memory from before would be reported later.
    for records in (_races, _waits, _copies):
        records.clear()


def device_work(milliseconds: float) -> None:
    """Queue a kernel of this virtual length on the current stream."""
    _active_library().sim_device_work(milliseconds)


def host_work(milliseconds: float) -> None:
    """Move the host's virtual clock on, as loading a batch would."""
    _active_library().sim_host_work(milliseconds)


def now() -> float:
    """The virtual millisecond at which everything queued so far will have finished."""
    return _active_library().sim_now()


def connect(library: ctypes.CDLL) -> None:
    """Start to record what the library reports."""
    global _library
    _library = library
    library.sim_listen(_on_race, _on_wait, _on_copy)
    atexit.register(library.sim_listen, None, None, None)  # A call into an interpreter that is exiting would crash.


def _active_library() -> ctypes.CDLL:
    """Raises without the simulator, where a test that expects no waits would otherwise pass for no reason."""
    if _library is None:
        raise RuntimeError(
            "The simulated GPU is not active in this process. Put tests/simulated_gpu/activate on PYTHONPATH and "
            "import torch first. Mark a test that needs it with pytest.mark.simulator."
        )
    return _library


@RaceListener
def _on_race(kind: bytes, text: bytes) -> None:
    race = Race(kind.decode(), text.decode(), _calling_line())
    if race not in _races:
        _races.append(race)
        os.write(2, f"{RACE_PREFIX}{race.place}: {race.text}\n".encode())  # One write, so ranks' lines do not mix.


@WaitListener
def _on_wait(cause: bytes, drains: bool) -> None:
    _waits.append(Wait(cause.decode(), drains, _calling_line()))


@CopyListener
def _on_copy(direction: bytes, how: bytes, size: int) -> None:
    _copies.append(Copy(direction.decode(), how.decode(), size, _calling_line()))


def _calling_line() -> str:
    """The innermost line on this thread's stack that belongs neither to torch nor to the simulator."""
    frame = sys._getframe()
    while _is_internal(frame.f_globals.get("__name__", "")):
        if frame.f_back is None:
            return "backward"
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _is_internal(module: str) -> bool:
    package, _, submodule = module.partition(".")
    return package == "torch" or (package == "simulated_gpu" and not submodule.startswith("test_"))
