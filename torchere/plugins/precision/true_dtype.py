"""Weights, inputs and arithmetic all in one type."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import map_tensors
from torchere.errors import ConfigurationError
from torchere.internals.modules import convert_tensors
from torchere.plugins.precision.base import PrecisionPlugin
from torchere.plugins.precision.tables import kept_tensors, warn_of_rounded_tables
from torchere.registry import Registry


class TruePrecisionPlugin(PrecisionPlugin):
    """Casts the module and the batch's floats to ``dtype``, which tensors made in a step get too."""

    def convert_module(self, module: nn.Module) -> nn.Module | None:
        kept: set[Tensor] = set()
        if torch.finfo(self.dtype).bits < 32:
            kept = kept_tensors(module)
            warn_of_rounded_tables(module, kept, self.dtype, self.precision)
        if not kept and _has_own_cast(module):
            module.to(dtype=self.dtype)
        else:  # torch's to() would drop the imaginary part of complex weights.
            convert_tensors(module, lambda tensor: tensor if tensor in kept else self._cast(tensor))
        return module

    def convert_input(self, batch: Any) -> Any:
        return map_tensors(batch, self._cast)

    def forward_context(self) -> AbstractContextManager[Any]:
        return _default_dtype(self.dtype)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor


class DoublePrecision(TruePrecisionPlugin):
    """float64 throughout."""

    precision = "64-true"
    dtype = torch.float64

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("64-true", cls, "float64 throughout")
        registry.alias("64", "64-true")


class HalfPrecision(TruePrecisionPlugin):
    """float16 or bfloat16 throughout, with no float32 copy of the weights and no loss scaling."""

    def __init__(self, precision: str = "16-true") -> None:
        dtypes = {"16-true": torch.float16, "bf16-true": torch.bfloat16}
        if not isinstance(precision, str) or precision not in dtypes:
            raise ConfigurationError(f'HalfPrecision takes "16-true" or "bf16-true", not {precision!r}.')
        self.precision = precision
        self.dtype = dtypes[precision]

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("16-true", cls, "float16 throughout", precision="16-true")
        registry.register("bf16-true", cls, "bfloat16 throughout", precision="bf16-true")


def _has_own_cast(module: nn.Module) -> bool:
    """Whether it overrides ``to``, as for tensors of its own, in a way that takes a dtype and is safe to give one."""
    if type(module).to is nn.Module.to or any(t.is_complex() for t in (*module.parameters(), *module.buffers())):
        return False
    try:
        inspect.signature(module.to).bind(dtype=torch.float32)
    except TypeError:
        return False
    return True


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
