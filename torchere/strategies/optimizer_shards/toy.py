"""A copy of an optimizer that works on small parameters of its own."""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchere.batches.nesting import tensors_in
from torchere.internals.optimizers import drop_hooks
from torchere.strategies.optimizer_shards.share import parameters_of

_LONGEST_SIDE = 6


class ToyMaker:
    """Copies all that the optimizer holds, inner optimizers and a model included, but for its hooks.

    Calling its class again would need arguments that only the user knows, and ``deepcopy`` drops an optimizer's
    attributes. ``place(toy, original)`` may shard a toy tensor as the original is.
    """

    def __init__(self, optimizer: Optimizer, place: Callable[[Tensor, Tensor], Tensor] = lambda toy, _: toy) -> None:
        parameters = parameters_of(optimizer)
        self._place = place
        self._shapes = {parameter.shape for parameter in parameters}
        self._copies: dict[int, Any] = {}  # Also the memo of deepcopy.
        generator = torch.Generator().manual_seed(0)
        for parameter in parameters:
            values = uneven_noise(toy_shape(parameter), generator).mul(0.1).to(parameter.device, parameter.dtype)
            self._copies[id(parameter)] = toy = nn.Parameter(place(values, parameter))
            vars(toy).update(vars(parameter) | vars(toy))  # Users mark parameters with attributes.
        self.optimizer: Optimizer = self._copy_object(optimizer)

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            return self._copies.setdefault(id(value), self._copy_tensor(value))
        if isinstance(value, (Optimizer, nn.Module)):
            return self._copy_object(value)
        if isinstance(value, dict):
            self._copies[id(value)] = new = copy.copy(value)
            new.clear()
            new.update({self._copy(key): self._copy(item) for key, item in value.items() if self._fits(key, item)})
            return new
        if type(value) in (list, tuple, set):
            return self._copies.setdefault(id(value), type(value)(map(self._copy, value)))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._copy(value.__self__))
        if isinstance(value, partial):
            return partial(self._copy(value.func), *map(self._copy, value.args), **value.keywords)
        return copy.deepcopy(value, self._copies)

    def _copy_object(self, value: Any) -> Any:
        self._copies[id(value)] = new = object.__new__(type(value))
        attributes = value.__getstate__() if isinstance(value, nn.Module) else vars(value)
        self._copies[id(attributes)] = attributes  # Keeps it alive, so that no id within it is used again.
        kept = {name: item for name, item in attributes.items() if name != "step"}  # A wrapper, bound to the original.
        vars(new).update({name: self._copy(item) for name, item in drop_hooks(kept).items()})
        return new

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        """What has a parameter's shape, such as a moment, shrinks with it."""
        if not tensor.ndim or tensor.shape not in self._shapes:
            return tensor.detach().clone()
        return self._place(torch.full(toy_shape(tensor), 0.01, dtype=tensor.dtype, device=tensor.device), tensor)

    def _fits(self, key: Any, item: Any) -> bool:
        """A parameter's state of other shapes, such as factored moments, is left for the first step to make anew."""
        return not isinstance(key, Tensor) or all(t.numel() == 1 or t.shape == key.shape for t in tensors_in(item))


def toy_shape(tensor: Tensor) -> list[int]:
    return [min(side, _LONGEST_SIDE) for side in tensor.shape]


def uneven_noise(shape: list[int], generator: torch.Generator) -> Tensor:
    """Its rows differ in size, so that no statistic of some of them is close to that of all."""
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return noise * torch.arange(1, shape[0] + 1, device="cpu").view(-1, *[1] * (len(shape) - 1)) if shape else noise
