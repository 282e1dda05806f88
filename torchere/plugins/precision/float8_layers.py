"""Making a linear layer one of torchao's, and a plain one again.

torchao's own conversion builds new layers. Those would lack the hooks of the old, by which it may be sharded.
"""

import dataclasses
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

_SETTINGS = ("config", "linear_mm_config", "scaling_type_input", "scaling_type_weight", "scaling_type_grad_output")


class SwitchableFloat8Linear(Float8Linear):  # type: ignore[misc]
    """Without its settings it is a plain layer: FSDP derives a class from it, which cannot be taken away again."""

    def forward(self, inputs: Tensor) -> Tensor:
        if "linear_mm_config" not in vars(self):
            return nn.Linear.forward(self, inputs)
        if torch.is_autocast_enabled(inputs.device.type):  # torchao looks only at CUDA's autocast.
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        with torch.autocast(inputs.device.type, enabled=False):  # Or emulation would round its factors once more.
            outputs: Tensor = super().forward(inputs)
        return outputs

    def extra_repr(self) -> str:
        return str(super().extra_repr() if "config" in vars(self) else nn.Linear.extra_repr(self))


def can_convert(layer: nn.Module) -> bool:
    """Not a subclass with a forward pass of its own."""
    return isinstance(layer, SwitchableFloat8Linear) or (
        isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward
    )


def convert(layer: Any, recipe: str, emulate: bool) -> None:
    # With scales that are powers of two, a value is rounded alike whichever other rows share its rank's batch.
    options = {"emulate": emulate, "pad_inner_dim": True, "round_scales_to_power_of_2": True}
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), **options)
    model = Float8Linear(1, 1, device="meta", config=config)
    vars(layer).update({name: getattr(model, name) for name in _SETTINGS})
    if not isinstance(layer, SwitchableFloat8Linear):
        layer.__class__ = _float8_class(layer.__class__)


def restore(layer: nn.Linear) -> None:
    for name in _SETTINGS:
        vars(layer).pop(name, None)
    layer.__class__ = vars(type(layer)).get("plain_class", type(layer))


@cache
def _float8_class(plain: type) -> Any:
    bases = (SwitchableFloat8Linear,) if plain is nn.Linear else (plain, SwitchableFloat8Linear)
    return type(f"Float8{plain.__name__}", bases, {"plain_class": plain})
