"""A running average of a module's weights, which follows the module when its layers change."""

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
        self.model = AveragedModel(live, **options)
        self._device = options["device"]
        self._layout = _layout(live)
        self._parameters_seen = list(live.parameters())
        """Kept alive, or a new parameter could get the ``id`` of one that was replaced."""

    def update(self) -> None:
        self._follow()
        whole, pairs = self.model.module, self._pairs()
        averaged = [pair for pair in pairs if _can_be_averaged(pair[0])]
        self.model.module = _Selection([kept for _, kept in averaged])
        try:
            self.model.update_parameters(_Selection([live for live, _ in averaged]))
        finally:
            self.model.module = whole
        for live, kept in pairs:
            if not _can_be_averaged(live):
                kept.data.copy_(live.data)
            elif not isinstance(live, nn.Parameter):
                present = live.data.to(kept.device)
                kept.data.copy_(torch.where(present.isfinite() & kept.data.isfinite(), kept.data, present))

    def swap(self) -> None:
        """Exchange the module's values with the copy's."""
        self._follow()
        pairs = self._pairs()
        # Tensors that are tied through their memory would see each other's new value.
        owners = Counter(live.data_ptr() for live, _ in pairs if live.layout is torch.strided)
        shared = {id(t): t.data.clone() for t, _ in pairs if t.layout is torch.strided and owners[t.data_ptr()] > 1}
        for live, kept in pairs:
            value = shared[id(live)] if id(live) in shared else live.data.clone()
            live.data.copy_(kept.data)
            kept.data.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        self._follow()
        state: dict[str, Any] = self.model.module.state_dict()
        return state

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(_tensors(self.live).values(), _tensors(self.model.module).values(), strict=True)
        return [(live, kept) for live, kept in pairs if not is_lazy(live)]

    def _follow(self) -> None:
        """If the module has changed, copy it anew, with the averages of the tensors that have not."""
        layout = _layout(self.live)
        if list(layout.items()) == list(self._layout.items()):
            return
        live = _tensors(self.live)
        kept = dict(zip(self._layout, _tensors(self.model.module).values(), strict=True))
        same = {id(tensor): kept[entry] for entry, tensor in zip(layout, live.values(), strict=True) if entry in kept}
        # By now plain attributes may hold what cannot be copied, such as a loss with its graph. The copy shares them.
        of_torch = vars(nn.Module())
        plain = {id(v): v for part in self.live.modules() for name, v in vars(part).items() if name not in of_torch}
        for tensor in live.values():
            plain.pop(id(tensor), None)
        new = copy.deepcopy(self.live, plain | same)
        self.model.module = new if self._device is None else new.to(self._device)
        self._layout, self._parameters_seen = layout, list(self.live.parameters())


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


def _can_be_averaged(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and (tensor.is_floating_point() or tensor.is_complex())
