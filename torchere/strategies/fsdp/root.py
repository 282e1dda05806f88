"""The module that FSDP takes for the whole model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn

from torchere.batches.nesting import is_sharded
from torchere.distributed import collective_log, process_group
from torchere.internals.fsdp import shard_copy_stream
from torchere.internals.modules import convert_tensors
from torchere.internals.tensors import can_be_swapped
from torchere.metric_objects import is_metric
from torchere.strategies.fsdp import mixed_precision

T = TypeVar("T")

LEFT_TO_ROOT = "_parameters_left_to_root"
"""An attribute of each unit that can be gathered in half precision: the names of its parameters that cannot."""


class Root(nn.Module):
    """Its forward pass is a whole step, whichever of the module's methods that calls."""

    def __init__(self, module: nn.Module, device: torch.device, layout: dict[str, int] | None) -> None:
        super().__init__()
        self.module, self.layout = module, layout
        self._half_units = [part for part in module.modules() if LEFT_TO_ROOT in vars(part)]
        # FSDP does not look inside a unit for the root's parameters, so these get a second place here.
        self.in_float32 = nn.ParameterList(p for unit in self._half_units for p in _left_to_root(unit))
        self._gathers_in: torch.dtype | str | None = "not chosen yet"
        self._device = device
        self._is_on_host = self._is_in_step = False
        self._calls_under_way = 0

    def gather_in(self, dtype: torch.dtype | None) -> None:
        """Choose the type of the gathered weights. None is that of the shards."""
        if dtype != self._gathers_in:
            self._gathers_in = dtype
            for unit in self._half_units:
                unit.reshard()  # type: ignore[operator]
                mixed_precision.gather_in(unit, dtype)

    def finish_reading_shards(self) -> None:
        """Backward may prefetch a unit in vain, and then leaves that copy running while the host updates the shards."""
        shard_copy_stream(self).record_event().synchronize()

    def move_to_host(self) -> None:
        """Buffers stay, because a method of the model may use them before any call has brought the shards back."""
        if self._device.type == "cpu":
            return
        for metric in filter(is_metric, self.modules()):
            metric.cpu()
        # torch moves a shard by swapping its tensor, which it cannot while a graph or the compiler refers to that.
        shards = [shard for shard in self.parameters() if not shard.is_cpu]
        if shards and all(map(can_be_swapped, shards)):
            self._is_on_host = True
            convert_tensors(self, lambda t: t.cpu() if is_sharded(t) or isinstance(t, nn.Parameter) else t)

    def return_to_device(self) -> None:
        with torch.inference_mode(False):
            for part in [self] if self._is_on_host else filter(is_metric, self.modules()):
                part.to(self._device)
        self._is_on_host = False

    def forward(self, step: Callable[[], T]) -> T:
        return self.within_step(step)

    def follow(self, units: dict[str, nn.Module]) -> None:
        """Ranks that run different units would wait for each other's shards, or take them for their own."""
        note = torch.compiler.disable(_note_if_gathered)
        for name, unit in units.items():
            inner_units = (part for part in unit.modules() if part is not unit and hasattr(part, "reshard"))
            inner = {parameter for part in inner_units for parameter in part.parameters()} | {*_left_to_root(unit)}
            if path := next((path for path, parameter in unit.named_parameters() if parameter not in inner), None):
                unit.register_forward_pre_hook(partial(note, name, path), prepend=True)

    def within_step(self, work: Callable[[], T]) -> T:
        self._is_in_step = True
        try:
            return work()
        finally:
            self._is_in_step = False

    def serve_calls_outside_steps(self, parts: Iterable[nn.Module]) -> None:
        """A hook may call the model too. If only some ranks do, they get an error, and do not wait for the shards."""
        for part in dict.fromkeys(parts):
            part.register_forward_pre_hook(self._before_call, prepend=True)
            part.register_forward_hook(self._after_call, always_call=True)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Around a method that calls parts of the model many times, within a step or outside one."""
        try:
            self._before_call()
            yield
        finally:
            self._after_call()

    def _before_call(self: Any, *_: Any) -> None:
        if not self._is_in_step:
            self._calls_under_way += 1
            if self._calls_under_way == 1:
                process_group.meet("a call of the sharded model")
                if self._is_on_host:
                    self.return_to_device()
                self.gather_in(None)
                self.unshard()

    def _after_call(self: Any, *_: Any) -> None:
        if not self._is_in_step:
            self._calls_under_way -= 1
            if not self._calls_under_way:
                self.reshard()


def _left_to_root(unit: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in unit.named_parameters() if name in vars(unit).get(LEFT_TO_ROOT, ())]


def _note_if_gathered(name: str, own_parameter: str, unit: nn.Module, _: Any) -> None:
    if is_sharded(attrgetter(own_parameter)(unit)):  # It may have been kept whole since its last call.
        collective_log.note(f"gathering the shards of {name}")
