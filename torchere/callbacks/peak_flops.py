"""The peak arithmetic rates of common GPUs."""

import re
from typing import NamedTuple

import torch


class _Peak(NamedTuple):
    """In TFLOP/s, for dense matrices. ``half`` is both float16 and bfloat16."""

    float32: float
    tensor_float32: float
    half: float
    float64: float | None = None


_PEAKS = {
    "h200": _Peak(66.9, 494.7, 989.4, 33.5),
    "h100 hbm3": _Peak(66.9, 494.7, 989.4, 33.5),
    "h100 pcie": _Peak(51.2, 378, 756, 25.6),
    "a100": _Peak(19.5, 156, 312, 9.7),
    "l40": _Peak(90.5, 90.5, 181),
    "l4": _Peak(30.3, 60, 121),
    "t4": _Peak(8.1, 8.1, 65),
    "v100 sxm2": _Peak(15.7, 15.7, 125, 7.8),
    "v100 pcie": _Peak(14, 14, 112, 7),
}
"""By the words that the driver's name for the card must have."""
_OTHER_CARDS = {"nvl", "mig"}
"""Words that mark a slower variant, or a slice of a card."""


def peak_of(card: str, dtype: torch.dtype) -> int | None:
    """FLOPs a second, for the driver's name of a card."""
    words = set(re.findall(r"[a-z0-9]+", card.lower()))
    peak = next((peak for key, peak in _PEAKS.items() if words.issuperset(key.split())), None)
    if peak is None or words & _OTHER_CARDS:
        return None
    single = peak.float32 if torch.get_float32_matmul_precision() == "highest" else peak.tensor_float32
    rates = {torch.float64: peak.float64, torch.float32: single, torch.float16: peak.half, torch.bfloat16: peak.half}
    return round(rate * 1e12) if (rate := rates.get(dtype)) else None


def get_available_flops(device: torch.device, dtype: torch.dtype) -> int | None:
    """The device's peak FLOPs a second in this dtype, or None if that is not known."""
    return peak_of(torch.cuda.get_device_name(device), dtype) if device.type == "cuda" else None
