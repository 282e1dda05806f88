"""Precision plugins, cluster environments and checkpoint storage. Import them from here or from their folders."""

from torchere.plugins.environments import ClusterEnvironment
from torchere.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from torchere.plugins.precision import (
    ApexMixedPrecisionPlugin,
    DoublePrecision,
    HalfPrecision,
    MixedPrecision,
    MixedPrecisionPlugin,
    NativeMixedPrecisionPlugin,
    Precision,
    PrecisionPlugin,
    TPUHalfPrecisionPlugin,
)

__all__ = [
    "ApexMixedPrecisionPlugin",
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
    "TPUHalfPrecisionPlugin",
    "TorchCheckpointIO",
]
