"""Finding out where the time goes."""

from torchere.profilers.base import Profiler
from torchere.profilers.pytorch import PyTorchProfiler
from torchere.profilers.simple import SimpleProfiler

__all__ = ["Profiler", "PyTorchProfiler", "SimpleProfiler"]
