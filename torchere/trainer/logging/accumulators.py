"""The running totals behind an epoch's metrics, and their reduction by name across ranks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchere.errors import ConfigurationError

_REDUCTIONS: dict[Any, str] = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}
_REDUCTIONS |= {torch.mean: "mean", torch.sum: "sum", torch.min: "min", torch.max: "max"}
_REDUCTIONS |= {sum: "sum", min: "min", max: "max"}


def reduction_name(name: str, reduce_fx: Any) -> str:
    key = reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx
    if key not in _REDUCTIONS:
        raise ConfigurationError(
            f'self.log({name!r}, reduce_fx={reduce_fx!r}): choose "mean", "sum", "min" or "max". '
            "For anything else, log a torchmetrics object."
        )
    return _REDUCTIONS[key]


def combine(reduction: str, values: Iterable[Any], weights: Iterable[float]) -> Any:
    """One value from several numbers or tensors."""
    pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    values = [value for value, _ in pairs]
    if not pairs:
        return math.nan
    if reduction == "mean":
        total = sum(weight for _, weight in pairs)
        return values[0] if len(pairs) == 1 else sum(value * weight for value, weight in pairs) / total
    if reduction == "sum":
        return sum(values)
    return getattr(torch.stack(_on_one_device(values)), reduction)()


def as_tensor(value: float, is_double: bool = False) -> Tensor:
    """In float32, unless that would round a count, such as that of the tokens seen."""
    is_large_count = abs(value) > 2**24 and value % 1 == 0
    return torch.tensor(value, dtype=torch.float64 if is_double or is_large_count else torch.float32)


def _on_one_device(values: list[Any]) -> list[Tensor]:
    """Numbers and scalar tensors as tensors beside each other. Those from the host are filled in, without a wait."""
    like = next((value for value in values if isinstance(value, Tensor) and not value.is_cpu), None)
    if like is None:
        return [torch.as_tensor(value, dtype=getattr(value, "dtype", torch.float64)) for value in values]
    is_on_host = [not isinstance(value, Tensor) or value.is_cpu for value in values]
    like = _widened(like) if any(is_on_host) else like
    pairs = zip(values, is_on_host, strict=True)
    return [torch.full_like(like, float(value)) if on_host else value.to(like.device) for value, on_host in pairs]


def _widened(value: Tensor) -> Tensor:
    """Long epochs outgrow float32, but MPS, TPUs and some other GPUs have nothing wider."""
    return value.to(torch.float64 if value.is_cpu or value.is_cuda else torch.float32)


@dataclass
class Total:
    """What one rank has logged under one name in this epoch."""

    name: str
    epoch_name: str
    reduction: str
    prog_bar: bool
    logger: bool
    rank_zero_only: bool
    is_double: bool
    metric_path: str | None
    """Where the torchmetrics object is in the module, if one was logged. It keeps its own totals."""
    loaders: list[int] = field(default_factory=list)
    """The loaders whose steps logged it; empty if only hooks did."""
    value: Any = None
    """The weighted sum for a mean, else the sum, minimum or maximum. It stays on its device until it is read."""
    weight: float = 0.0
    is_new: bool = True
    """Whether it has changed since it was last reduced."""

    def add(self, value: Tensor | float, weight: float) -> None:
        self.is_new = True
        if not weight:
            return
        if isinstance(value, Tensor) and not value.is_cpu and getattr(self.value, "is_cpu", False):
            self.value = self.value.item()  # The total moves to the device, below.
        if isinstance(value, Tensor) and not isinstance(self.value, Tensor):
            value = _widened(value)
            self.value = None if self.value is None else torch.full_like(value, self.value)
        elif isinstance(value, Tensor) and not value.is_cpu:
            value = value.to(self.value.device)  # A model may be spread over several.
        factor = weight if self.reduction == "mean" else 1
        if self.value is None:
            self.value = value * factor
        elif self.reduction in ("mean", "sum") and isinstance(self.value, Tensor):
            self.value.add_(value, alpha=factor)
        elif self.reduction in ("mean", "sum"):
            self.value += value * factor
        else:
            so_far = torch.as_tensor(self.value, dtype=getattr(self.value, "dtype", torch.float64))
            value = float(value) if getattr(value, "is_cpu", False) else value  # Or clamp would refuse its device.
            self.value = so_far.clamp(max=value) if self.reduction == "min" else so_far.clamp(min=value)
        self.weight += weight

    def as_plain(self) -> dict[str, Any]:
        return vars(self) | {
            "value": None if self.value is None else float(self.value),
            "loaders": [*self.loaders],
        }

    def absorb(self, other: "Total") -> None:
        """Add another rank's total. Both hold plain numbers."""
        self.loaders = sorted({*self.loaders, *other.loaders})
        self.is_new |= other.is_new
        if self.value is None or other.value is None:
            self.value = other.value if self.value is None else self.value
        else:
            reduction = "sum" if self.reduction == "mean" else self.reduction
            self.value = float(combine(reduction, (self.value, other.value), (1, 1)))
        self.weight += other.weight

    def result(self) -> Tensor:
        value = math.nan if self.value is None else self.value / self.weight if self.reduction == "mean" else self.value
        return as_tensor(value, self.is_double)


def merge(of_ranks: Iterable[dict[str, dict[str, Any]]]) -> dict[str, Total]:
    """Totals by name, from those that each rank has. A name counts only on the ranks that logged it."""
    merged: dict[str, Total] = {}
    for totals in of_ranks:
        for name, plain in totals.items():
            if name in merged:
                merged[name].absorb(Total(**plain))
            else:
                merged[name] = Total(**plain)
    return merged
