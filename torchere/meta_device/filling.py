"""Giving allocated tensors their first values, while no more than one layer is whole.

Every rank initialises each layer whole, from the same random state, and keeps its share. So the values do not depend on
the strategy or on the number of ranks. Meanwhile all other layers show meta tensors, so that a ``reset_parameters``
which also initialises submodules changes only the one whose turn it is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import is_shared_out, whole_shape
from torchere.errors import ConfigurationError
from torchere.hugging_face.initialisers import initialisers_of
from torchere.internals.layers import torchs_initialiser
from torchere.internals.modules import buffer_slots, parameter_slots
from torchere.internals.tensors import change_count
from torchere.meta_device import pending
from torchere.meta_device.pending import Source
from torchere.plugins.io.shares import copy_share


def fill(module: nn.Module, device: torch.device) -> None:
    """Call after ``pending.allocate``. Layers are initialised on ``device``."""
    layers = dict(module.named_modules())
    tensors = {path: pending.own_tensors(layer) for path, layer in layers.items()}
    sources = {path: pending.sources_in(layer) for path, layer in layers.items()}
    settled: set[Tensor] = set()  # A tied weight gets its values once, from a file if any of its layers names one.
    for path in layers:
        for name, source in sources[path].items():
            if source is not Source.INITIALISER and (tensor := tensors[path][name]) not in settled:
                settled.add(tensor)
                if isinstance(source, Tensor):
                    copy_share(tensor, source)
    with _showing_meta_tensors(module), torch.no_grad():
        for path in layers:
            if names := [name for name in sources[path] if tensors[path][name] not in settled]:
                settled.update(tensors[path][name] for name in names)
                _initialise(module, path, tensors[path], names, device)
    pending.forget(module)


def _initialise(module: nn.Module, path: str, own: dict[str, Tensor], names: list[str], device: torch.device) -> None:
    steps = path.split(".") if path else []
    layer, *_ = lineage = [module.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1)]
    shown = pending.own_tensors(layer)
    readable = {
        name: _like(t, t.detach().clone()) for name, t in own.items() if name not in names and not is_shared_out(t)
    }
    unset = {name: _like(own[name], _unset(own[name], device)) for name in names}
    changes = {name: change_count(tensor) for name, tensor in unset.items()}
    _show(layer, readable | unset)
    for initialise in _initialisers(lineage):
        initialise()
    values = pending.own_tensors(layer)
    for name in names:
        is_untouched = values[name] is unset[name] and change_count(unset[name]) == changes[name]
        if values[name].is_meta or (values[name].isnan().any() if _is_inexact(values[name]) else is_untouched):
            raise ConfigurationError(
                f"{'.'.join([*steps, name])} was built on the meta device, and nothing gives it values. Set it in a "
                "method reset_parameters of its layer, load it with torchere.utilities.load_weights, or "
                "build it with its values. trainer.init_module(empty_init=True) keeps those of buffers."
            )
        copy_share(own[name], values[name].detach())
    _show(layer, shown)


def _initialisers(lineage: list[nn.Module]) -> Iterator[Callable[[], Any]]:
    """Of a layer and then of the modules around it, which is the order in which their constructors end."""
    for depth, part in enumerate(lineage):
        if callable(reset := getattr(type(part), "reset_parameters", None) or torchs_initialiser(part)):
            yield partial(reset, part)
        yield from initialisers_of(part, lineage[: depth + 1])


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _unset(like: Tensor, device: torch.device) -> Tensor:
    return torch.full(whole_shape(like), torch.nan if _is_inexact(like) else 0, dtype=like.dtype, device=device)


def _like(original: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values


def _show(layer: nn.Module, tensors: dict[str, Tensor]) -> None:
    for slots in (parameter_slots(layer), buffer_slots(layer)):
        slots.update({name: tensors[name] for name in slots.keys() & tensors.keys()})


@contextmanager
def _showing_meta_tensors(module: nn.Module) -> Iterator[None]:
    originals = {layer: pending.own_tensors(layer) for layer in module.modules()}
    try:
        for layer, own in originals.items():
            empty = {name: torch.empty(whole_shape(t), dtype=t.dtype, device="meta") for name, t in own.items()}
            _show(layer, {name: _like(own[name], tensor) for name, tensor in empty.items()})
        yield
    finally:
        for layer, own in originals.items():
            _show(layer, own)
