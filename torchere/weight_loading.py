"""Putting saved weights into a module: all of them or, if they do not fit, none.

torch copies what fits before it raises, and a backup to undo that would double the model's memory. So torch is given
the module's own tensors in place of the saved ones that fit. It checks keys and shapes as ever, and changes nothing.
The saved values are copied once it has found no fault. Only a layer with loading code of its own needs the saved
values at once, and so only such layers are backed up.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import is_sharded, local_part
from torchere.internals.modules import buffer_slots, child_slots, has_loading_code, parameter_slots
from torchere.plugins.io.mapped import copy_into_memory, may_lend_to
from torchere.strategies.base import TrainingTypePlugin

Load = Callable[[dict[str, Any]], Any]


def load_all_or_nothing(module: nn.Module, state: dict[str, Any], load: Load) -> None:
    """``load(state)``, but if that raises a RuntimeError, the module keeps its weights. ``state`` is used up."""
    method = getattr(load, "func", load)  # It may be a partial.
    own = _tensors_of(module)
    plain = _plainly_loaded(module, own) if _is_torchs_own(method) else set()
    postponed = {name: state[name] for name in state if name in plain and _can_copy(state[name], own[name])}
    # A set, so that tied weights are backed up once.
    at_risk = {own[name] for name in own.keys() - postponed.keys() if name in state or name not in plain}
    backup = [(local_part(tensor), local_part(tensor).to("cpu", copy=True)) for tensor in at_risk]
    # Loading code may keep what it is given. A strategy that shards copies just this rank's share itself.
    lent = {name for name in own if is_sharded(own[name])} if may_lend_to(method) else set()
    copy_into_memory([state[name] for name in state.keys() - postponed.keys() - lent])
    state.update({name: own[name] for name in postponed})
    try:
        load(state)
    except RuntimeError:
        for tensor, old in backup:
            tensor.data.copy_(old)
        raise
    own = _tensors_of(module)  # set_extra_state may have built a submodule anew.
    with torch.no_grad():
        for name, saved in postponed.items():
            if name in own:
                own[name].copy_(saved)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    named = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor) and not tensor.is_meta}


def _is_torchs_own(method: Load) -> bool:
    """Whether the method does no more than call the module's ``load_state_dict``."""
    return getattr(method, "__func__", None) in (nn.Module.load_state_dict, TrainingTypePlugin.load_module_state)


def _plainly_loaded(module: nn.Module, own: dict[str, Tensor]) -> set[str]:
    """The names of the tensors that ``load_state_dict`` would only copy into, with no other code looking on."""
    if _overrides(module, "load_state_dict"):
        return set()
    return set(_plain_names(module, "")) & own.keys() & module.state_dict().keys()


def _plain_names(layer: nn.Module, prefix: str) -> list[str]:
    if has_loading_code(layer):  # Such code sees the submodules' weights too.
        return []
    names = []
    if not _overrides(layer, "set_extra_state"):  # It runs after the layer's own tensors are loaded, and may use them.
        names += [prefix + name for name in chain(parameter_slots(layer), buffer_slots(layer))]
    for name, child in child_slots(layer).items():
        if child is not None:
            names += _plain_names(child, f"{prefix}{name}.")
    return names


def _overrides(layer: nn.Module, method: str) -> bool:
    return getattr(getattr(layer, method), "__func__", None) is not getattr(nn.Module, method)


def _can_copy(saved: Any, own: Tensor) -> bool:
    """Whether ``own.copy_(saved)`` is sure to work."""
    are_dense = all(
        type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided and not (t.is_meta or t.is_quantized)
        for t in (saved, own)
    )
    return are_dense and saved.shape == own.shape
