"""A running average of a module's weights, which follows the module when its layers change."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel


class AveragedCopy:
    """torch's ``AveragedModel``, for a module that may have lazy layers, or get new ones.

    A tensor that is new or has a new shape enters the average at its present value. Integers, flags and infinities,
    as in index tables and attention masks, have no average and are copied.
    """

    def __init__(self, live: nn.Module, options: dict[str, Any]) -> None:
        self.live = live
        self.model = AveragedModel(nn.Module(), **options)
        self.model.use_buffers = True  # It is to average all that it is shown.
        self._use_buffers = options["use_buffers"]
        self._device = options["device"]
        self._layout: dict[_Entry, str] = {}
        self._parameters_seen: list[nn.Parameter] = []
        """Kept alive, or a new parameter could get the ``id`` of one that was replaced."""
        self._copy_anew(_layout(live))

    def update(self) -> None:
        self.follow()
        whole, pairs = self.model.module, self._pairs()
        averaged = [pair for pair in pairs if self._is_averaged(pair[0])]
        self.model.module = _Selection([kept for _, kept in averaged])
        try:
            self.model.update_parameters(_Selection([live for live, _ in averaged]))
        finally:
            self.model.module = whole
        for live, kept in pairs:
            if not self._is_averaged(live):
                kept.data.copy_(live.data)
            elif not isinstance(live, nn.Parameter):
                present = live.data.to(kept.device)
                kept.data.copy_(torch.where(present.isfinite() & kept.data.isfinite(), kept.data, present))

    def _is_averaged(self, tensor: Tensor) -> bool:
        has_average = tensor.layout is torch.strided and (tensor.is_floating_point() or tensor.is_complex())
        return has_average and (self._use_buffers or isinstance(tensor, nn.Parameter))

    def swap(self) -> None:
        """Exchange the module's values with the copy's."""
        self.follow()
        pairs = self._pairs()
        # Tensors that are tied through their memory would see each other's new value.
        owners = Counter(live.data_ptr() for live, _ in pairs if live.layout is torch.strided)
        shared = {id(t): t.data.clone() for t, _ in pairs if t.layout is torch.strided and owners[t.data_ptr()] > 1}
        for live, kept in pairs:
            value = shared[id(live)] if id(live) in shared else live.data.clone()
            live.data.copy_(kept.data)
            kept.data.copy_(value)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(_tensors(self.live).values(), _tensors(self.model.module).values(), strict=True)
        return [(live, kept) for live, kept in pairs if not is_lazy(live)]

    def follow(self) -> None:
        """Call before reading the copy, in case the module's tensors have changed."""
        if list((layout := _layout(self.live)).items()) != list(self._layout.items()):
            self._copy_anew(layout)

    def _copy_anew(self, layout: dict[_Entry, str]) -> None:
        """The tensors that have not changed keep their averages."""
        kept = dict(zip(self._layout, _tensors(self.model.module).values(), strict=True))
        live = zip(layout, _tensors(self.live).values(), strict=True)
        same = {id(tensor): kept[entry] for entry, tensor in live if entry in kept}
        new = copy.deepcopy(self.live, _stand_ins(self.live) | same)
        self.model.module = new if self._device is None else new.to(self._device)
        self._layout, self._parameters_seen = layout, list(self.live.parameters())


def copy_of(module: nn.Module) -> nn.Module:
    """Like ``deepcopy``, also for a module that holds things which that refuses."""
    return copy.deepcopy(module, _stand_ins(module))


def _stand_ins(module: nn.Module) -> dict[int, Any]:
    """For what ``deepcopy`` may refuse: lazy buffers, tensors with a graph, and objects such as open files."""
    attributes = [value for part in module.modules() for value in vars(part).values()]
    copied = (dict, list, tuple, set, Tensor, nn.Module)  # Moving the copy to another device may change these.
    shared = {id(value): value for value in attributes if not isinstance(value, copied)}
    lazy = {id(buffer): nn.UninitializedBuffer() for buffer in module.buffers() if is_lazy(buffer)}
    for value in list(attributes):
        attributes += value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    with_graph = [value for value in attributes if isinstance(value, Tensor) and value.grad_fn is not None]
    return shared | lazy | {id(tensor): tensor.detach().clone() for tensor in with_graph}


class _Selection(nn.Module):
    """Shows ``AveragedModel`` only some of a module's tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return (tensor for tensor in self.tensors if isinstance(tensor, nn.Parameter))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (tensor for tensor in self.tensors if not isinstance(tensor, nn.Parameter))


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


class _Entry(NamedTuple):
    """What must stay the same about a tensor for its average to stay valid."""

    identity: int | str
    """A parameter's ``id``, since it may move to another name. A buffer's name, since it is often assigned anew."""
    dtype: torch.dtype
    shape: torch.Size | None


def _layout(module: nn.Module) -> dict[_Entry, str]:
    return {
        _Entry(id(t) if isinstance(t, nn.Parameter) else name, t.dtype, None if is_lazy(t) else t.shape): name
        for name, t in _tensors(module).items()
    }
