"""Small stand-ins for weights and states, which tell later whether those have changed."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from torchere.batches.nesting import is_sharded

_SAMPLES = 4


def of_weights(module: nn.Module) -> dict[str, str] | None:
    """None for a sharded module, whose ranks would come to different answers."""
    parameters = dict(module.named_parameters())
    if any(map(is_sharded, parameters.values())):
        return None
    return {name: of_value(parameter) for name, parameter in parameters.items()}


def of_value(value: Any) -> str:
    """Tensors and arrays go by their first few elements, and objects that are no plain data by their class."""
    if isinstance(value, Mapping):
        return repr([(of_value(key), of_value(item)) for key, item in value.items()])
    if isinstance(value, (list, tuple, set)):
        return repr([of_value(item) for item in value])
    if isinstance(value, numpy.ndarray):
        return repr((value.shape, value.flat[:_SAMPLES].tolist()))
    if type(value) in (Tensor, nn.Parameter) and _is_plain(value):
        return repr((value.shape, value.detach().reshape(-1)[:_SAMPLES].tolist()))
    return repr(value) if isinstance(value, (Number, str)) else type(value).__qualname__


def _is_plain(tensor: Tensor) -> bool:
    """Whether its elements can be read as numbers. Some types of one byte are packed, and cannot."""
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout is torch.strided and tensor.element_size() > 1 and not is_special
