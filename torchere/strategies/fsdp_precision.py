"""Gathering shards in half precision, under a mixed precision.

Autocast alone would cast each gathered float32 weight, and keep that copy for backward, so a rank would end the forward
pass with the whole model. Under FSDP's ``MixedPrecisionPolicy`` the gathered weights are already half, and are freed.

A policy holds for all parameters of a unit, but normalisation layers must stay in float32, as they do under autocast.
So a unit leaves those, which are small, to the root. The root is gathered for the whole step, and has no policy.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchere.data.nesting import is_sharded

_HALVES = (torch.float16, torch.bfloat16)
_NORMALISATIONS = (nn.LayerNorm, nn.RMSNorm)  # Their weights may have several dimensions.
_LOOK_UPS = (nn.Embedding, nn.EmbeddingBag)  # Autocast makes no copy of them.


def policy_for(dtype: torch.dtype | None) -> Any:
    """Gradients are averaged in float32. Inputs are left to autocast, which rounds only where that is safe."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    return MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast casts weights to at this moment, if it is on."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def can_gather_in(dtype: torch.dtype, unit: nn.Module) -> bool:
    """Whether a unit that is about to be sharded has weights that autocast would cast to this type, and can take it."""
    layers = [layer for layer in _own_layers(unit) if _has_matrix(layer) and not isinstance(layer, _LOOK_UPS)]
    stored = {parameter.dtype for layer in layers for parameter in layer.parameters(recurse=False)}
    # Spectral normalisation, for one, computes with its weight and its float32 buffers where autocast does not reach.
    has_buffers = any(buffer.is_floating_point() for layer in layers for buffer in layer.buffers())
    return dtype in _HALVES and bool(stored - {dtype}) and stored <= {torch.float32, *_HALVES} and not has_buffers


def float32_layers(unit: nn.Module) -> list[nn.Module]:
    """Those with parameters, but no matrix and no sharded part: normalisations, activations and the like."""
    return [
        layer
        for layer in _own_layers(unit)
        if list(layer.parameters(recurse=False))
        and not any(map(_has_matrix, layer.modules()))
        and not any(map(is_sharded, layer.parameters()))
    ]


def _own_layers(unit: nn.Module) -> Iterator[nn.Module]:
    """The unit and its submodules, but for those within an inner unit."""
    yield unit
    for child in unit.children():
        if not hasattr(child, "reshard"):
            yield from _own_layers(child)


def _has_matrix(layer: nn.Module) -> bool:
    return not isinstance(layer, _NORMALISATIONS) and any(p.ndim > 1 for p in layer.parameters(recurse=False))


def gather_in(unit: Any, dtype: torch.dtype | None) -> None:
    """Change a resharded unit's policy: a call outside a step has no autocast, and another run its own precision.

    FSDP has no public way to do this.
    """
    group = unit._get_fsdp_state()._fsdp_param_group
    group.mp_policy = policy_for(dtype)
    for parameter in group.fsdp_params:
        parameter.all_gather_outputs = []  # They are made again, in the new type.
        vars(parameter).pop("_unsharded_param", None)
    group._init_mp_dtypes()
    if group._orig_dtype is None:  # All are frozen. If a hook thaws them, their gradients must be cast back too.
        group._orig_dtype, group._reduce_dtype = group.fsdp_params[0].orig_dtype, group.mp_policy.reduce_dtype
