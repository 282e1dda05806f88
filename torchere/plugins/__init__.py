"""Precision plugins, cluster environments and checkpoint storage. Import them from here or from their folders."""

from typing import TYPE_CHECKING

from torchere.lazy import on_first_use
from torchere.plugins.environments import ClusterEnvironment
from torchere.plugins.io import CheckpointIO, TorchCheckpointIO
from torchere.plugins.precision import DoublePrecision, HalfPrecision, MixedPrecisionPlugin, Precision, PrecisionPlugin

if TYPE_CHECKING:
    from torchere.plugins.io import AsyncCheckpointIO
    from torchere.plugins.precision import (
        ApexMixedPrecisionPlugin,
        Float8Precision,
        MixedPrecision,
        NativeMixedPrecisionPlugin,
        TPUHalfPrecisionPlugin,
    )
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "AsyncCheckpointIO": "io",
            "ApexMixedPrecisionPlugin": "precision",
            "Float8Precision": "precision",
            "MixedPrecision": "precision",
            "NativeMixedPrecisionPlugin": "precision",
            "TPUHalfPrecisionPlugin": "precision",
        },
    )

__all__ = [
    "ApexMixedPrecisionPlugin",
    "AsyncCheckpointIO",
    "CheckpointIO",
    "ClusterEnvironment",
    "DoublePrecision",
    "Float8Precision",
    "HalfPrecision",
    "MixedPrecision",
    "MixedPrecisionPlugin",
    "NativeMixedPrecisionPlugin",
    "Precision",
    "PrecisionPlugin",
    "TPUHalfPrecisionPlugin",
    "TorchCheckpointIO",
]
