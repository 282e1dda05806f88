"""ZeRO, on DeepSpeed."""

from torchere.strategies.deepspeed.strategy import DeepSpeedStrategy

__all__ = ["DeepSpeedStrategy"]
