"""Precision plugins, cluster environments and checkpoint storage. Import them from here or from their folders."""

from torchere.plugins.environments import ClusterEnvironment
from torchere.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from torchere.plugins.precision import (
    DoublePrecision,
    HalfPrecision,
    MixedPrecision,
    MixedPrecisionPlugin,
    NativeMixedPrecisionPlugin,
    Precision,
    PrecisionPlugin,
)

__all__ = [
    "AsyncCheckpointIO",
    "CheckpointIO",
    "ClusterEnvironment",
    "DoublePrecision",
    "HalfPrecision",
    "MixedPrecision",
    "MixedPrecisionPlugin",
    "NativeMixedPrecisionPlugin",
    "Precision",
    "PrecisionPlugin",
    "TorchCheckpointIO",
]
