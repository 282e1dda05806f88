"""Lightning's precision classes for one strategy each, and their older names.

In torchere any precision works under any strategy, so each of these builds the ordinary plugin.
"""

import warnings
from collections.abc import Callable
from typing import Any

from torchere import plugins
from torchere.errors import ConfigurationError
from torchere.registry import StrategyRegistry


class _ForOneStrategy:
    def __new__(cls, precision: str = "32-true", scaler: Any = None) -> Any:
        if cls not in _CLASSES:
            raise ConfigurationError(f"{cls.__name__} must derive from MixedPrecision, HalfPrecision or Precision.")
        name = StrategyRegistry.entry(precision, "precision").name
        if scaler is not None and name != "16-mixed":
            raise ConfigurationError(f'{cls.__name__}({precision!r}) uses no scaler. Only "16-mixed" does.')
        return StrategyRegistry.get(name, **({} if scaler is None else {"scaler": scaler}))


class FSDPPrecision(_ForOneStrategy): ...


class DeepSpeedPrecision(_ForOneStrategy): ...


_CLASSES = (FSDPPrecision, DeepSpeedPrecision)


def _older_name(name: str, build: Callable[..., Any]) -> Any:
    def warn_and_build(cls: type, *args: Any, **kwargs: Any) -> Any:
        warnings.warn(f"{name} is an older name. Leave out its ending, Plugin.", DeprecationWarning, stacklevel=2)
        return build(*args, **kwargs)

    return type(name, (), {"__new__": warn_and_build})


def _older_subclass(name: str, base: type) -> Any:
    """Libraries still subclass these."""

    def warn_and_init(self: Any, *args: Any, **kwargs: Any) -> None:
        warnings.warn(f"{name} is an older name. Leave out its ending, Plugin.", DeprecationWarning, stacklevel=2)
        base.__init__(self, *args, **kwargs)  # type: ignore[misc]

    return type(name, (base,), {"__init__": warn_and_init, "__module__": __name__})


PrecisionPlugin = _older_subclass("PrecisionPlugin", plugins.Precision)
DoublePrecisionPlugin = _older_subclass("DoublePrecisionPlugin", plugins.DoublePrecision)
HalfPrecisionPlugin = _older_subclass("HalfPrecisionPlugin", plugins.HalfPrecision)
MixedPrecisionPlugin = _older_subclass("MixedPrecisionPlugin", plugins.MixedPrecision)
DeepSpeedPrecisionPlugin = _older_name("DeepSpeedPrecisionPlugin", DeepSpeedPrecision)
FSDPPrecisionPlugin = _older_name("FSDPPrecisionPlugin", FSDPPrecision)
FSDPMixedPrecisionPlugin = _older_name(
    "FSDPMixedPrecisionPlugin", lambda precision, device, scaler=None: FSDPPrecision(precision, scaler)
)
