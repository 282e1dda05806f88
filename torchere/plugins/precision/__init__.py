"""The number formats to train in."""

from torchere.plugins.precision.base import MixedPrecisionPlugin, PrecisionPlugin
from torchere.plugins.precision.native_amp import NativeMixedPrecisionPlugin
from torchere.plugins.precision.true_dtype import DoublePrecision, HalfPrecision, TruePrecisionPlugin
from torchere.registry import StrategyRegistry

Precision = PrecisionPlugin
MixedPrecision = NativeMixedPrecisionPlugin

for _cls in (PrecisionPlugin, DoublePrecision, HalfPrecision, NativeMixedPrecisionPlugin):
    _cls.register_strategies(StrategyRegistry)

__all__ = [
    "DoublePrecision",
    "HalfPrecision",
    "MixedPrecision",
    "MixedPrecisionPlugin",
    "NativeMixedPrecisionPlugin",
    "Precision",
    "PrecisionPlugin",
    "TruePrecisionPlugin",
]
