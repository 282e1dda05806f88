"""The private parts of torch's layers and of ``torch.nn.utils.prune``."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.prune import BasePruningMethod


def is_batch_norm(module: nn.Module) -> bool:
    """These layers have no public base class, and other libraries derive theirs from the private one."""
    return isinstance(module, _BatchNorm)


def pruning_hooks(layer: nn.Module) -> dict[str, Any]:
    """By the name of each pruned tensor of this one layer. ``prune.is_pruned`` does not say which they are."""
    hooks = layer._forward_pre_hooks.values()
    return {hook._tensor_name: hook for hook in hooks if isinstance(hook, BasePruningMethod)}


def torchs_initialiser(layer: nn.Module) -> Any:
    """Two of torch's classes have a private method where all others have ``reset_parameters``. None for the rest."""
    return type(layer)._reset_parameters if isinstance(layer, (nn.MultiheadAttention, nn.Transformer)) else None


@contextmanager
def without_weak_references(module: nn.Module) -> Iterator[None]:
    """Recurrent layers keep weak references to their weights, and ``swap_tensors`` refuses a tensor that has any."""
    recurrent = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]
    for layer in recurrent:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in recurrent:
            layer._flat_weight_refs = [
                weight if weight is None else weakref.ref(weight) for weight in layer._flat_weights
            ]
