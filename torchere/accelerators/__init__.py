"""Kinds of device. An accelerator also composes the training type and the precision."""

from torchere.accelerators.base import Accelerator
from torchere.accelerators.cpu import CPUAccelerator
from torchere.accelerators.cuda import CUDAAccelerator
from torchere.accelerators.mps import MPSAccelerator
from torchere.accelerators.tpu import TPUAccelerator
from torchere.accelerators.xpu import XPUAccelerator
from torchere.registry import StrategyRegistry

for _cls in (CPUAccelerator, CUDAAccelerator, MPSAccelerator, TPUAccelerator, XPUAccelerator):
    _cls.register_strategies(StrategyRegistry)

__all__ = ["Accelerator", "CPUAccelerator", "CUDAAccelerator", "MPSAccelerator", "TPUAccelerator", "XPUAccelerator"]
