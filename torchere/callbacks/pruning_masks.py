"""The masks of ``torch.nn.utils.prune``: listing, saving, restoring and removing them.

A pruned ``weight`` is the product of the parameter ``weight_orig`` and the buffer ``weight_mask``. A hook computes it
before each forward pass of its layer.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from torchere.checkpoint_format import with_plain_keys
from torchere.internals.layers import pruning_hooks

Target = tuple[nn.Module, str]
"""A layer, and the name of one of its parameters as it was before any pruning."""


def targets_in(module: nn.Module) -> dict[str, Target]:
    """All that is or could be pruned, by its key in the unpruned ``state_dict``. A shared layer has several keys."""
    found = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        pruned = pruning_hooks(layer)
        own = [name for name, _ in layer.named_parameters(recurse=False, remove_duplicate=False)]
        for name in (*pruned, *(name for name in own if name not in {f"{each}_orig" for each in pruned})):
            found[f"{path}.{name}" if path else name] = (layer, name)
    return with_plain_keys(found)


def mask_of(layer: nn.Module, name: str) -> Tensor | None:
    return layer.get_buffer(f"{name}_mask") if name in pruning_hooks(layer) else None


def parameter_of(layer: nn.Module, name: str) -> nn.Parameter:
    return layer.get_parameter(f"{name}_orig" if name in pruning_hooks(layer) else name)


def refresh(layers: Iterable[nn.Module]) -> None:
    """Compute the pruned tensors again. They are as old as their layer's latest forward pass."""
    for layer in layers:
        for hook in pruning_hooks(layer).values():
            hook(layer, ())


def remove_masks(module: nn.Module) -> None:
    """Leave plain parameters, with zeros where they were pruned."""
    for layer in module.modules():
        for name in pruning_hooks(layer):
            prune.remove(layer, name)


def fold_masks(module: nn.Module, state: dict[str, Any]) -> None:
    """Change the module's ``state_dict`` into what it would be after ``remove_masks``."""
    for key, target in targets_in(module).items():
        if mask_of(*target) is not None and f"{key}_mask" in state:
            values = state.pop(f"{key}_orig")
            state[key] = state.pop(f"{key}_mask").to(values.dtype) * values


def fit_to_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for ``load_state_dict``: give the module masks just where the state has them."""
    keys = with_plain_keys(state)
    for key, (layer, name) in targets_in(module).items():
        is_pruned = mask_of(layer, name) is not None
        if not is_pruned and f"{prefix}{key}_orig" in keys and f"{prefix}{key}_mask" in keys:
            prune.identity(layer, name)
        elif is_pruned and prefix + key in keys:
            prune.remove(layer, name)


def save(module: nn.Module, in_full: Iterable[Target] = ()) -> dict[str, dict[str, Any]]:
    """What a ``state_dict`` with folded masks lacks: each mask, and the values that it hides.

    For the targets ``in_full`` it holds all values, whether or not they are pruned.
    """
    saved, whole = {}, set(in_full)
    for key, target in targets_in(module).items():
        mask, parameter = mask_of(*target), parameter_of(*target)
        if mask is None and target not in whole:
            continue
        entry = saved[key] = dict[str, Any](requires_grad=parameter.requires_grad)
        if mask is not None:
            entry["mask"] = (mask.bool() if mask.equal(mask.bool().to(mask)) else mask).to("cpu", copy=True)
        if target in whole:
            entry["values"] = parameter.detach().to("cpu", copy=True)
        else:
            entry["hidden"] = parameter.detach()[mask != 1].cpu()
    return saved


def restore(module: nn.Module, saved: dict[str, dict[str, Any]]) -> None:
    """Undo the folding or any later pruning, from what ``save`` returned."""
    targets = targets_in(module)
    for key, entry in saved.items():
        layer, name = targets[key]
        values = parameter_of(layer, name).requires_grad_(entry["requires_grad"]).detach()
        kept = entry["values"] if "values" in entry else values.to("cpu", copy=True)
        if "hidden" in entry:
            kept[entry["mask"] != 1] = entry["hidden"].to(kept.dtype)
        if mask_of(layer, name) is not None:
            prune.remove(layer, name)
        with torch.no_grad():
            parameter_of(layer, name).copy_(kept)
        if "mask" in entry:
            prune.custom_from_mask(layer, name, entry["mask"].to(values))
