"""Linear layers in float8, on torchao, within bfloat16 autocast."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from torchere import argument_checks as check
from torchere.errors import ConfigurationError, warn
from torchere.plugins.precision.base import MixedPrecisionPlugin, outside_autocast
from torchere.rank_zero import rank_zero_only
from torchere.registry import Registry

_TILE = 16  # The float8 kernels multiply matrices whose sides are multiples of this.
_FIRST_CAPABILITY = (8, 9)


class Float8Precision(MixedPrecisionPlugin):
    """Linear layers multiply in float8, and the rest runs as under ``bf16-mixed``. Weights stay in float32.

    ``layer_filter(layer, name)`` chooses among the ``nn.Linear`` layers; by default, all whose two sizes are multiples
    of 16. With ``emulate``, values are rounded to float8 and then multiplied in float32, which is slow. That is what
    happens on the CPU. ``recipe`` is one of torchao's.
    """

    precision = "fp8"
    dtype = torch.bfloat16

    def __init__(
        self,
        layer_filter: Callable[[nn.Linear, str], bool] | None = None,
        emulate: bool | None = None,
        recipe: str = "tensorwise",
    ) -> None:
        self.layer_filter = check.function(self, "layer_filter", layer_filter, optional=True) or _fits_the_kernels
        self._asks_to_emulate = check.flag(self, "emulate", emulate, optional=True)
        self.recipe = check.choice(self, "recipe", recipe, ("tensorwise", "rowwise", "rowwise_with_gw_hp"))
        self.emulate = bool(emulate)
        self._device = torch.device("cpu")
        self._layers: list[nn.Linear] = []

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("fp8", cls, "float8 linear layers within bfloat16 autocast; emulated on the CPU")

    def assign_device(self, device: torch.device) -> None:
        if not find_spec("torchao"):
            raise ConfigurationError(
                'precision="fp8" needs torchao. Run pip install \'torchere[fp8]\', or use precision="bf16-mixed".'
            )
        if device.type not in ("cpu", "cuda") or (device.type == "cpu" and self._asks_to_emulate is False):
            raise ConfigurationError(
                f'precision="fp8" runs on CUDA, and emulated on the CPU, but not so on the {device.type} accelerator. '
                'Use precision="bf16-mixed".'
            )
        self._device, self.emulate = device, bool(self._asks_to_emulate) or device.type == "cpu"
        self.remark = "emulated: the rounding of float8, without its speed" if self.emulate else None

    def convert_module(self, module: nn.Module) -> nn.Module | None:
        from torchere.plugins.precision import float8_layers  # It imports torchao, which takes seconds.

        # Not when the Trainer is built: asking starts CUDA, after which a process cannot fork.
        if not self.emulate and (capability := torch.cuda.get_device_capability(self._device)) < _FIRST_CAPABILITY:
            raise ConfigurationError(
                f'precision="fp8" needs a GPU of compute capability 8.9 or more, and this one has {capability}. Use '
                'precision="bf16-mixed", or Float8Precision(emulate=True) to try the rounding.'
            )
        linear = {name: layer for name, layer in module.named_modules() if float8_layers.can_convert(layer)}
        chosen = [layer for name, layer in linear.items() if self.layer_filter(layer, name)]
        if not chosen:
            rank_zero_only(warn)(
                f'precision="fp8" changes nothing in {type(module).__name__}, which runs as under "bf16-mixed": it has '
                f"no nn.Linear that layer_filter takes. By default, both sizes must be multiples of {_TILE}."
            )
        for layer in chosen:
            float8_layers.convert(layer, self.recipe, self.emulate)
        self._layers = [*self._layers, *chosen]
        return module

    def forward_context(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self.dtype)

    def outside_forward(self) -> AbstractContextManager[Any]:
        return outside_autocast(self._device.type)

    def teardown(self) -> None:
        """The layers multiply as before, whatever runs them next."""
        if self._layers:
            from torchere.plugins.precision import float8_layers

            for layer in self._layers:
                float8_layers.restore(layer)
        self._layers = []


def _fits_the_kernels(layer: nn.Linear, name: str) -> bool:
    return layer.in_features % _TILE == layer.out_features % _TILE == 0
