"""The module that FSDP takes for the whole model."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn

from torchere.data.nesting import is_sharded
from torchere.strategies import process_group, trail

T = TypeVar("T")


class Root(nn.Module):
    """Its forward pass is a whole step, whichever of the module's methods that calls."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._is_in_step = False
        self._calls_under_way = 0

    def forward(self, step: Callable[[], T]) -> T:
        return self.within_step(step)

    def follow(self, units: dict[str, nn.Module]) -> None:
        """Ranks that run different units would wait for each other's shards, or take them for their own."""
        note = torch.compiler.disable(_note_if_gathered)
        for name, unit in units.items():
            inner_units = (part for part in unit.modules() if part is not unit and hasattr(part, "reshard"))
            inner = {parameter for part in inner_units for parameter in part.parameters()}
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

    def _before_call(self: Any, *_: Any) -> None:
        if not self._is_in_step:
            self._calls_under_way += 1
            if self._calls_under_way == 1:
                process_group.meet("a call of the sharded model")
                self.unshard()

    def _after_call(self: Any, *_: Any) -> None:
        if not self._is_in_step:
            self._calls_under_way -= 1
            if not self._calls_under_way:
                self.reshard()


def _note_if_gathered(name: str, own_parameter: str, unit: nn.Module, _: Any) -> None:
    if is_sharded(attrgetter(own_parameter)(unit)):  # It may have been kept whole since its last call.
        trail.note(f"gathering the shards of {name}")
