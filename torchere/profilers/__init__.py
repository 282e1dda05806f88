"""Finding out where the time goes."""

from typing import TYPE_CHECKING

from torchere.lazy import on_first_use
from torchere.profilers.base import Profiler

if TYPE_CHECKING:
    from torchere.profilers.pytorch import PyTorchProfiler
    from torchere.profilers.simple import SimpleProfiler
else:
    __getattr__, __dir__ = on_first_use(__name__, {"PyTorchProfiler": "pytorch", "SimpleProfiler": "simple"})

__all__ = ["Profiler", "PyTorchProfiler", "SimpleProfiler"]
