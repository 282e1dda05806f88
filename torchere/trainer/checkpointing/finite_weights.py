"""Finding the weights that hold a NaN or an infinity, without copying them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from torchere.batches.nesting import local_part
from torchere.internals.tensors import stored_values

_PIECE = 2**20
"""How many elements are tested at a time, where the test needs temporary tensors of that size."""


def non_finite_weights(module: nn.Module) -> list[str]:
    """The names of the saved parameters and buffers that hold a NaN or an infinity. It waits once for each device."""
    saved = module.state_dict().keys()
    flags: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if name in saved and _can_be_non_finite(tensor) and (values := _real_values(local_part(tensor))).numel():
            flags[values.device][name] = _is_finite(values)
    return [
        name
        for on_device in flags.values()
        for name, is_finite in zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True)
        if not is_finite
    ]


def _can_be_non_finite(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.dtype is torch.float4_e2m1fn_x2:
        return False
    return tensor.is_floating_point() or tensor.is_complex()


def _real_values(tensor: Tensor) -> Tensor:
    """A dense, real view of the numbers that the tensor stores."""
    if tensor.is_sparse:
        tensor = stored_values(tensor)
    elif tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        tensor = tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _is_finite(values: Tensor) -> Tensor:
    """One bool, which stays on the device."""
    if type(values) is not Tensor:  # A subclass, such as a quantised weight, may not allow views or reductions.
        return values.isfinite().all()
    is_float8 = values.element_size() == 1  # It has few kernels of its own, so it is converted piece by piece.
    if (values.is_cpu or values.is_cuda) and not is_float8:
        # On these devices a NaN anywhere makes both extremes NaN, and finding them allocates nothing.
        return torch.stack([values.amin(), values.amax()]).isfinite().all()
    return torch.stack([(piece.float() if is_float8 else piece).isfinite().all() for piece in _pieces(values)]).all()


def _pieces(values: Tensor) -> Iterator[Tensor]:
    """Views of at most ``_PIECE`` elements. Flattening would copy a tensor that is not contiguous."""
    if values.numel() <= _PIECE:
        yield values
        return
    for half in values.chunk(2, dim=values.shape.index(max(values.shape))):
        yield from _pieces(half)
