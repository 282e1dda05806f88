"""Tensors that wait for their first values, and where those will come from.

Sharding replaces tensors but keeps layers, so each layer holds the record of its own.
"""

from collections.abc import Collection
from enum import Enum
from itertools import chain, filterfalse

import torch
from torch import Tensor, nn

from torchere.batches.nesting import is_sharded
from torchere.internals.layers import without_weak_references
from torchere.internals.modules import buffer_slots, convert_tensors, parameter_slots

_PENDING = "_pending_tensors"


class Source(Enum):
    INITIALISER = "the layer's reset_parameters"
    CHECKPOINT = "a checkpoint that is loaded after set-up"


def own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    slots = chain(parameter_slots(layer).items(), buffer_slots(layer).items())
    return {name: tensor for name, tensor in slots if tensor is not None}


def sources_in(layer: nn.Module) -> dict[str, Source | Tensor]:
    """For each of its own tensors that waits. A tensor is the saved value, which may be still in its file."""
    on_meta = dict.fromkeys((name for name, tensor in own_tensors(layer).items() if tensor.is_meta), Source.INITIALISER)
    sources: dict[str, Source | Tensor] = on_meta | vars(layer).get(_PENDING, {})
    return sources


def waiting(module: nn.Module) -> dict[str, Source | Tensor]:
    """The same for a whole module, by the names of its ``state_dict``."""
    layers = module.named_modules(remove_duplicate=False)
    return {f"{path}.{name}".lstrip("."): it for path, layer in layers for name, it in sources_in(layer).items()}


def set_source(module: nn.Module, name: str, source: Source | Tensor) -> None:
    path, _, own_name = name.rpartition(".")
    vars(module.get_submodule(path)).setdefault(_PENDING, {})[own_name] = source


def expect_checkpoint(module: nn.Module, names: Collection[str]) -> None:
    """The tensors of these names need no values of their own before it."""
    for name in waiting(module).keys() & names:
        set_source(module, name, Source.CHECKPOINT)


def what_is_initialised(module: nn.Module) -> str | None:
    """A line for the user, if any tensor is."""
    count = sum(source is Source.INITIALISER for source in waiting(module).values())
    if not count:
        return None
    return (
        f"{count} tensors are on the meta device, and get their first values from reset_parameters. What other "
        "code has done to them, as in __init__, is not repeated."
    )


def forget(module: nn.Module) -> None:
    for layer in module.modules():
        vars(layer).pop(_PENDING, None)


def keep_sources(module: nn.Module) -> None:
    """Note which tensors wait, before they are given memory and can no longer be told by their device."""
    for layer in module.modules():
        if sources := sources_in(layer):
            vars(layer)[_PENDING] = sources


def allocate(module: nn.Module, device: torch.device, shard_device: torch.device | None = None) -> None:
    """Give memory to what this rank holds of each meta tensor. It stays untouched until ``fill``."""
    keep_sources(module)
    on_meta = [tensor for layer in module.modules() for tensor in own_tensors(layer).values() if tensor.is_meta]
    with without_weak_references(module):
        for tensor in filterfalse(is_sharded, on_meta):
            allocate_whole(tensor, device)
    if any(map(is_sharded, on_meta)):  # FSDP must see this, as it does to_empty.
        convert_tensors(module, lambda t: torch.empty_like(t, device=shard_device or device) if t.is_meta else t)


def allocate_whole(tensor: Tensor, device: torch.device) -> None:
    """In place, so that tied weights stay tied. ``to_empty`` would give each of their layers a new one.

    Call it within ``without_weak_references``.
    """
    if tensor.is_meta:
        empty = torch.empty_like(tensor, device=device)
        empty = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
        vars(empty).update(vars(tensor))
        torch.utils.swap_tensors(tensor, empty)
