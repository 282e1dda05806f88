"""torchmetrics objects: recognising them without importing the package, copying their state, and sharing them."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import map_tensors
from torchere.internals.torchmetrics import (
    forget_computed_value,
    last_forward_value,
    set_last_forward_value,
    set_update_count,
)


def is_metric(value: Any) -> bool:
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(value, package.Metric)


def is_composed_metric(value: Any) -> bool:
    """Whether it is the result of arithmetic on metrics, such as ``precision + recall``."""
    module = sys.modules.get("torchmetrics.metric")
    return module is not None and isinstance(value, module.CompositionalMetric)


def holds_metric_state(value: Any) -> bool:
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(value, (package.Metric, package.MetricCollection))


def metric_states(module: nn.Module) -> dict[str, Any]:
    """A copy of what each metric in the module has accumulated, which ``state_dict`` leaves out."""
    metrics: Any = ((path, metric) for path, metric in module.named_modules() if is_metric(metric))
    return {
        path: (
            metric.update_count,
            map_tensors(metric.metric_state, lambda tensor: tensor.detach().to("cpu", copy=True)),
        )
        for path, metric in metrics
    }


def set_metric_states(module: nn.Module, states: dict[str, Any]) -> None:
    metrics: dict[str, Any] = dict(module.named_modules())
    for path in states.keys() & metrics.keys():
        metric, (updates, values) = metrics[path], states[path]
        for name, value in values.items():
            setattr(metric, name, map_tensors(value, partial(Tensor.to, device=metric.device, copy=True)))
        set_update_count(metric, updates)
        forget_computed_value(metric)


def drop_graphs(module: nn.Module) -> None:
    """A metric keeps its latest step's value, and with that the step's graph and its tensors on the device."""
    for metric in filter(is_metric, module.modules()):
        set_last_forward_value(metric, map_tensors(last_forward_value(metric), Tensor.detach))


class SharedMetric(nn.Module):
    """A replica's handle on the original metric or collection, which is on ``home``.

    Calls take turns. Their arguments go to ``home``, and what they return comes back to the replica's ``device``.
    """

    target: Any
    device: torch.device

    def __init__(
        self, target: Any, home: torch.device, device: torch.device, lock: AbstractContextManager[Any]
    ) -> None:
        super().__init__()
        vars(self).update(target=target, device=device, _home=home, _lock=lock, _last={})  # The target is no submodule.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            result = self._call(self.target, *args, **kwargs)
            # What self.log(name, metric) reports for this step, before another replica overwrites it.
            self._last.update({m: last_forward_value(m) for m in self.target.modules() if is_metric(m)})
        return result

    def last_value(self) -> Any:
        return self._last.get(self.target)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            args, kwargs = _moved((args, kwargs), self.device, self._home)
            return _moved(method(*args, **kwargs), self._home, self.device)

    def _handle(self, value: Any) -> Any:
        if holds_metric_state(value):
            member = SharedMetric(value, self._home, self.device, self._lock)
            vars(member)["_last"] = self._last
            return member
        return partial(self._call, value) if callable(value) else _moved(value, self._home, self.device)

    def items(self, **options: Any) -> list[tuple[str, Any]]:
        with self._lock:
            return [(name, self._handle(member)) for name, member in self.target.items(**options)]

    def __getitem__(self, name: str) -> Any:
        with self._lock:
            return self._handle(self.target[name])

    def __getattr__(self, name: str) -> Any:
        return self._handle(getattr(self.target, name))


def _moved(value: Any, source: torch.device, destination: torch.device) -> Any:
    if source == destination:
        return value
    return map_tensors(value, lambda tensor: tensor.to(destination) if tensor.device == source else tensor)
