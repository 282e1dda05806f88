"""The number formats to train in."""

from typing import TYPE_CHECKING

from torchere.lazy import on_first_use
from torchere.plugins.precision.base import MixedPrecisionPlugin, PrecisionPlugin
from torchere.plugins.precision.true_dtype import DoublePrecision, HalfPrecision, TruePrecisionPlugin
from torchere.registry import StrategyRegistry

if TYPE_CHECKING:
    from torchere.plugins.precision.apex_amp import ApexMixedPrecisionPlugin
    from torchere.plugins.precision.float8 import Float8Precision
    from torchere.plugins.precision.native_amp import NativeMixedPrecisionPlugin
    from torchere.plugins.precision.tpu import TPUHalfPrecisionPlugin

    MixedPrecision = NativeMixedPrecisionPlugin
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "ApexMixedPrecisionPlugin": "apex_amp",
            "Float8Precision": "float8",
            "NativeMixedPrecisionPlugin": "native_amp",
            "TPUHalfPrecisionPlugin": "tpu",
            "MixedPrecision": "native_amp:NativeMixedPrecisionPlugin",
        },
    )

Precision = PrecisionPlugin

for _cls in (PrecisionPlugin, DoublePrecision, HalfPrecision):
    _cls.register_strategies(StrategyRegistry)
for _class_name, _names in {
    "NativeMixedPrecisionPlugin": ["16-mixed", "bf16-mixed", "16", "bf16"],
    "ApexMixedPrecisionPlugin": ["apex"],
    "Float8Precision": ["fp8"],
    "TPUHalfPrecisionPlugin": ["tpu-bf16"],
}.items():
    StrategyRegistry._defer("precision", _names, __name__, _class_name)

__all__ = [
    "ApexMixedPrecisionPlugin",
    "DoublePrecision",
    "Float8Precision",
    "HalfPrecision",
    "MixedPrecision",
    "MixedPrecisionPlugin",
    "NativeMixedPrecisionPlugin",
    "Precision",
    "PrecisionPlugin",
    "TPUHalfPrecisionPlugin",
    "TruePrecisionPlugin",
]
