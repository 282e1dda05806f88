"""Gathering shards in half precision, under a mixed precision.

Autocast alone would cast each gathered float32 weight, and keep that copy for backward, so a rank would end the forward
pass with the whole model. Under FSDP's ``MixedPrecisionPolicy`` the gathered weights are already half, and are freed.

A policy holds for all parameters of a unit, but those that autocast would not cast must stay in float32: the weights of
a normalisation, a learned rate or a mask token. So a unit leaves those, which are small, to the root. The root is
gathered for the whole step, and has no policy.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from torchere.internals.fsdp import set_precision_policy
from torchere.internals.modules import is_convolution

_HALVES = (torch.float16, torch.bfloat16)
_NEVER_CAST = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, ParametrizationList)
_SMALL = 0.02  # Of a unit's parameters.


def policy_for(dtype: torch.dtype | None) -> Any:
    """Gradients are averaged in float32. Inputs are left to autocast, which rounds only where that is safe."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    return MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast casts weights to at this moment, if it is on."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def left_in_float32(unit: nn.Module, dtype: torch.dtype) -> list[nn.Parameter] | None:
    """What a unit must leave to the root to be gathered in ``dtype``. None if it cannot be, or would gain nothing."""
    owned = [(layer, parameter) for layer in _own_layers(unit) for parameter in layer.parameters(recurse=False)]
    small = _SMALL * sum(parameter.numel() for _, parameter in owned)
    left = dict.fromkeys(parameter for layer, parameter in owned if not _is_cast(layer, parameter, small))
    stored = {parameter.dtype for _, parameter in owned if parameter not in left}
    gains = dtype in _HALVES and stored - {dtype} and stored <= {torch.float32, *_HALVES}
    fit_the_root = all(_is_vector(parameter) or parameter.numel() <= small for parameter in left)
    return list(left) if gains and fit_the_root else None


def _is_cast(layer: nn.Module, parameter: nn.Parameter, small: float) -> bool:
    """Whether autocast would cast it. A large matrix in a layer of the user's is taken for the factor of a product."""
    if isinstance(layer, nn.Linear) or is_convolution(layer):
        # A weight that is no parameter is computed, as under spectral normalisation.
        return "weight" in dict(layer.named_parameters(recurse=False))
    if isinstance(layer, (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)):
        return True
    return not isinstance(layer, _NEVER_CAST) and not _is_vector(parameter) and parameter.numel() > small


def _is_vector(parameter: nn.Parameter) -> bool:
    return sum(size > 1 for size in parameter.shape) <= 1


def _own_layers(unit: nn.Module) -> Iterator[nn.Module]:
    """The unit and its submodules, but for those within an inner unit."""
    yield unit
    for child in unit.children():
        if not hasattr(child, "reshard"):
            yield from _own_layers(child)


def gather_in(unit: Any, dtype: torch.dtype | None) -> None:
    """Change a resharded unit's policy: a call outside a step has no autocast, and another run its own precision."""
    set_precision_policy(unit, policy_for(dtype))
    if torch.is_inference_mode_enabled():  # FSDP keeps what it makes at the first gather, and updates it in place.
        with torch.inference_mode(False), torch.no_grad():
            unit.unshard()
            unit.reshard()
