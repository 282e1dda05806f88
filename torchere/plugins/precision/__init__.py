"""The number formats to train in."""

from torchere.plugins.precision.apex_amp import ApexMixedPrecisionPlugin
from torchere.plugins.precision.base import MixedPrecisionPlugin, PrecisionPlugin
from torchere.plugins.precision.native_amp import NativeMixedPrecisionPlugin
from torchere.plugins.precision.tpu import TPUHalfPrecisionPlugin
from torchere.plugins.precision.true_dtype import DoublePrecision, HalfPrecision, TruePrecisionPlugin
from torchere.registry import StrategyRegistry

Precision = PrecisionPlugin
MixedPrecision = NativeMixedPrecisionPlugin

for _cls in (
    PrecisionPlugin,
    DoublePrecision,
    HalfPrecision,
    NativeMixedPrecisionPlugin,
    ApexMixedPrecisionPlugin,
    TPUHalfPrecisionPlugin,
):
    _cls.register_strategies(StrategyRegistry)

__all__ = [
    "ApexMixedPrecisionPlugin",
    "DoublePrecision",
    "HalfPrecision",
    "MixedPrecision",
    "MixedPrecisionPlugin",
    "NativeMixedPrecisionPlugin",
    "Precision",
    "PrecisionPlugin",
    "TPUHalfPrecisionPlugin",
    "TruePrecisionPlugin",
]
