"""Putting saved weights into a module: all of them or, if they do not fit, none.

torch copies what fits before it raises, and a backup to undo that would double the model's memory. So torch is given
the module's own tensors in place of the saved ones that fit. It checks keys and shapes as ever, and changes nothing.
The saved values are copied once it has found no fault. Only a layer with loading code of its own needs the saved
values at once, and so only such layers are backed up.
"""

from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchere.batches.nesting import is_sharded, is_shared_out, local_part, whole_shape
from torchere.internals.fsdp import loading_hook_ids
from torchere.internals.layers import without_weak_references
from torchere.internals.modules import buffer_slots, child_slots, has_loading_code, parameter_slots
from torchere.meta_device import pending
from torchere.plugins.io import stored
from torchere.plugins.io.mapped import copy_into_memory, may_lend_to
from torchere.plugins.io.shares import copy_share
from torchere.strategies.base import SHARDED_ROOT, TrainingTypePlugin

Load = Callable[[dict[str, Any]], Any]


def load_all_or_nothing(module: nn.Module, state: dict[str, Any], load: Load) -> None:
    """``load(state)``, but if that raises a RuntimeError, the module keeps its weights. ``state`` is used up.

    A tensor that is still on the meta device only notes its saved value, and reads it when the module is set up.
    """
    method = getattr(load, "func", load)  # It may be a partial.
    own, waiting = tensors_of(module), pending.waiting(module)
    plain = _plainly_loaded(module, own) if _is_torchs_own(method) or may_lend_to(method) else set()
    postponed = {name: state[name] for name in state if name in plain and _can_copy(state[name], own[name])}
    loaded_at_once = {
        name for name in waiting if name in state and name not in postponed and state[name] is not own[name]
    }
    for name in loaded_at_once:
        if is_sharded(own[name]):
            raise RuntimeError(f"{name} is sharded and still on the meta device. Load it before it is sharded.")
        pending.set_source(module, name, waiting[name])  # It still waits, if loading fails.
    if loaded_at_once:
        with without_weak_references(module):
            for name in loaded_at_once:
                pending.allocate_whole(own[name], torch.device("cpu"))
    # A set, so that tied weights are backed up once.
    at_risk = {
        own[name] for name in own.keys() - postponed.keys() - waiting.keys() if name in state or name not in plain
    }
    backup = [(local_part(tensor), local_part(tensor).to("cpu", copy=True)) for tensor in at_risk]
    # Loading code may keep what it is given. A strategy that shards copies just this rank's share itself.
    lent = {name for name in own if is_shared_out(own[name])} if may_lend_to(method) else set()
    copy_into_memory(in_memory := {name: state[name] for name in state.keys() - postponed.keys() - lent})
    state.update(in_memory)
    postponed = {name: saved for name, saved in postponed.items() if saved is not own[name]}
    state.update({name: own[name] for name in postponed})
    try:
        load(state)
    except RuntimeError:
        for tensor, old in backup:
            tensor.data.copy_(old)
        raise
    own = tensors_of(module)  # set_extra_state may have built a submodule anew.
    for name in loaded_at_once:
        pending.set_source(module, name, pending.Source.CHECKPOINT)
    for name, saved in postponed.items():
        if name in waiting:
            pending.set_source(module, name, saved)
        elif name in own:
            copy_share(own[name], saved)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    named = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}


def with_tied_names(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """A safetensors file holds a tied weight under only one of its names."""
    own = tensors_of(module)
    saved = {own[name]: value for name, value in state.items() if name in own}
    return {name: saved[tensor] for name, tensor in own.items() if tensor in saved} | state


def _is_torchs_own(method: Load) -> bool:
    """Whether the method does no more than call the module's ``load_state_dict``."""
    return getattr(method, "__func__", None) in (nn.Module.load_state_dict, TrainingTypePlugin.load_module_state)


def _plainly_loaded(module: nn.Module, own: dict[str, Tensor]) -> set[str]:
    """The names of the tensors that ``load_state_dict`` would only copy into, with no other code looking on."""
    if _overrides(module, "load_state_dict"):
        return set()
    root = vars(module).get(SHARDED_ROOT)
    harmless = loading_hook_ids(root if isinstance(root, nn.Module) else module)
    return set(_plain_names(module, "", harmless)) & own.keys() & module.state_dict().keys()


def _plain_names(layer: nn.Module, prefix: str, harmless_hook_ids: Collection[int]) -> list[str]:
    if has_loading_code(layer, harmless_hook_ids):  # Such code sees the submodules' weights too.
        return []
    names = []
    if not _overrides(layer, "set_extra_state"):  # It runs after the layer's own tensors are loaded, and may use them.
        names += [prefix + name for name in chain(parameter_slots(layer), buffer_slots(layer))]
    for name, child in child_slots(layer).items():
        if child is not None:
            names += _plain_names(child, f"{prefix}{name}.", harmless_hook_ids)
    return names


def _overrides(layer: nn.Module, method: str) -> bool:
    return getattr(getattr(layer, method), "__func__", None) is not getattr(nn.Module, method)


def _can_copy(saved: Any, own: Tensor) -> bool:
    """Whether ``copy_share(own, saved)`` is sure to work."""
    if saved is own:
        return True
    has_values = _is_dense(saved) and (not saved.is_meta or stored.is_stored(saved))
    return has_values and _is_dense(own) and saved.shape == whole_shape(own)


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) or is_sharded(tensor)
    return is_plain and tensor.layout is torch.strided and not tensor.is_quantized
