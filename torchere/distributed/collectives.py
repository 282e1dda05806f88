"""Collectives on tensors that torch lacks: gathering unequal lengths, and copying many tensors at once."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchere.distributed import collective_log, tree
from torchere.errors import ConfigurationError, RankError
from torchere.internals.distributed import broadcast_in_buckets

Layout = tuple[torch.Size, torch.dtype]

_BUCKET_BYTES = 64 * 2**20
_is_allowed = False

# The methods of ProcessGroup that torch.distributed's collectives end in.
_COLLECTIVES = [
    name
    for name in vars(dist.ProcessGroup)
    if name.replace("_", "").startswith(("all", "barrier", "broadcast", "gather", "reduce", "scatter"))
]


def reduce(tensor: Tensor, operation: Any, group: Any) -> Tensor:
    """``operation`` is a name or a ``ReduceOp``. The argument is not changed."""
    name = operation.lower() if isinstance(operation, str) else None
    is_mean = name in ("mean", "avg") or operation == dist.ReduceOp.AVG
    if name not in (None, "mean", "avg", "sum", "min", "max"):
        raise ConfigurationError(f'Unknown reduce_op {operation!r}. Choose "mean", "sum", "min" or "max".')
    if name or is_mean or operation is None:
        operation = getattr(dist.ReduceOp, name.upper() if name and not is_mean else "SUM")
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, operation, group)
    return result / dist.get_world_size(group) if is_mean else result


def gather(tensor: Tensor, layouts: Sequence[Layout], group: Any, sync_grads: bool) -> Tensor:
    """All ranks' tensors, whose shapes and dtypes are ``layouts``.

    Equal shapes are stacked. Unequal lengths are joined under a first dimension of 1, so that flattening
    the first two dimensions gives all rows either way. An empty tensor may have any shape and dtype.
    """
    filled = [(shape, dtype) for shape, dtype in layouts if shape.numel()] or layouts[:1]
    if len({(len(shape), shape[1:], dtype) for shape, dtype in filled}) > 1:
        found = ", ".join(f"{tuple(shape)} {dtype}" for shape, dtype in layouts)
        raise RankError(
            f"all_gather needs tensors that differ in their first dimension at most. The ranks have {found}."
        )
    shape, dtype = filled[0]
    lengths = [(other[0] if other else 1) if other.numel() else 0 for other, _ in layouts]
    rows = tensor.to(dtype).reshape(lengths[dist.get_rank(group)], *shape[1:])
    joined: Tensor = _GatherRows.apply(rows if sync_grads else rows.detach(), lengths, group)
    is_even = len(set(lengths)) == 1
    return joined.reshape(len(layouts), *shape) if is_even else joined.unsqueeze(0)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, lengths: list[int], group: Any) -> Tensor:
        ctx.lengths, ctx.group = lengths, group
        padded = rows.new_zeros(max(lengths), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = reduce(gradient, "sum", ctx.group)  # Every rank's loss depends on this rank's rows.
        return total.split(ctx.lengths)[dist.get_rank(ctx.group)], None, None


def copy_from(src: int, tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with those of rank ``src``, unseen by autograd."""
    if data := [tensor.data for tensor in tensors]:
        collective_log.note("copying weights or buffers")
        broadcast_in_buckets(data, src, _BUCKET_BYTES)


@contextmanager
def refused(reason: str, except_on: Collection[Any] = ()) -> Iterator[None]:
    """Make every collective raise, be it ours, the user's own or one inside a layer such as SyncBatchNorm.

    This patches ``ProcessGroup``, for the length of one uneven round. A group has no hook that runs before a
    collective, and a ``TorchDispatchMode`` would see them but make ``torch.compile`` pass over the step.
    """

    def refuse(group: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_allowed and group not in except_on:
            raise RankError(reason)
        return original.__get__(group)(*args, **kwargs)

    originals = {name: vars(dist.ProcessGroup)[name] for name in _COLLECTIVES}
    for name, original in originals.items():
        setattr(dist.ProcessGroup, name, partialmethod(refuse, original))
    try:
        with tree.refused(reason):
            yield
    finally:
        for name, method in originals.items():
            setattr(dist.ProcessGroup, name, method)


@contextmanager
def allowed() -> Iterator[None]:
    """Within ``refused``, for code whose collectives are right even if a rank takes part with a dummy batch."""
    global _is_allowed
    before, _is_allowed = _is_allowed, True
    try:
        yield
    finally:
        _is_allowed = before
