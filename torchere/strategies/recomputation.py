"""Activation checkpointing: a layer keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchere.hugging_face.generation import without_empty_cache


def recompute_in_backward(layer: nn.Module) -> None:
    """Its ``forward`` is wrapped, and not the layer itself, so the names of its weights stay as they are."""
    layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    keywords = {name: without_empty_cache(value) for name, value in kwargs.items()}
    return checkpoint(forward, *map(without_empty_cache, args), use_reentrant=False, **keywords)
