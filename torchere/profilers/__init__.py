"""Finding out where the time goes."""

from typing import TYPE_CHECKING

from torchere.lazy import on_first_use
from torchere.profilers.base import PassThroughProfiler, Profiler

if TYPE_CHECKING:
    from torchere.profilers.advanced import AdvancedProfiler
    from torchere.profilers.pytorch import PyTorchProfiler
    from torchere.profilers.simple import SimpleProfiler
else:
    __getattr__, __dir__ = on_first_use(
        __name__, {"AdvancedProfiler": "advanced", "PyTorchProfiler": "pytorch", "SimpleProfiler": "simple"}
    )

__all__ = ["AdvancedProfiler", "PassThroughProfiler", "Profiler", "PyTorchProfiler", "SimpleProfiler"]
