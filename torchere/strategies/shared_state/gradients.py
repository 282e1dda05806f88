"""Averaging the gradients that a wrapper such as DDP cannot: sparse ones, and those of new parameters."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from torchere.distributed import collectives, process_group

_DENSE = -1


@contextmanager
def trainable(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Unfreeze these for a while: a wrapper passes over those that are frozen when it meets them."""
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def average_gradients(parameters: Sequence[Tensor]) -> None:
    """All ranks call this. A gradient that is None on all stays None."""
    if not parameters:
        return
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    of_ranks = process_group.gather_objects([_rows_of(p.grad) for p in parameters], "averaging gradients one by one")
    for parameter, rows in zip(parameters, zip(*of_ranks, strict=True), strict=True):
        if _DENSE in rows:
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            parameter.grad = collectives.reduce(own, "mean", None)
        elif any(count is not None for count in rows):
            parameter.grad = _sparse_mean(parameter, [count or 0 for count in rows])


def _rows_of(gradient: Tensor | None) -> int | None:
    return None if gradient is None else len(gradient.values()) if gradient.is_sparse else _DENSE


def _sparse_mean(parameter: Tensor, rows: list[int]) -> Tensor:
    """By gathering the rows, since NCCL cannot reduce a sparse tensor."""
    indices = parameter.new_zeros(0, dtype=torch.long)
    values = parameter.new_zeros(0, *parameter.shape[1:])
    if parameter.grad is not None:
        indices, values = parameter.grad.indices()[0], parameter.grad.values()
    if any(rows):
        indices, values = _joined(indices, rows), _joined(values, rows) / len(rows)
    return torch.sparse_coo_tensor(indices[None], values, parameter.shape, check_invariants=False).coalesce()


def _joined(own: Tensor, rows: list[int]) -> Tensor:
    layouts = [(torch.Size([count, *own.shape[1:]]), own.dtype) for count in rows]
    return collectives.gather(own, layouts, None, sync_grads=False).flatten(0, 1)
