"""Splitting one batch into shares for replicas, and joining what the replicas return."""

from collections.abc import Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchere.batches.nesting import children, leaves, rebuild, tensors_in
from torchere.errors import ConfigurationError


class Share(NamedTuple):
    """The rows of a batch that one replica works on."""

    start: int
    rows: int


current_share: ContextVar[Share | None] = ContextVar("current_share", default=None)
"""Set while a replica runs, so that what it logs can be weighed against the other replicas."""


def split(batch: Any, parts: int, dim: int) -> dict[Share, Any]:
    """Cut ``batch`` into at most ``parts`` shares, none empty, that differ by at most one row."""
    total = _count_rows(batch, dim)
    parts = max(min(parts, total), 1)
    sizes = [total // parts + (part < total % parts) for part in range(parts)]
    shares = map(Share, accumulate(sizes, initial=0), sizes)
    return {share: _cut(batch, share, total, dim) for share in shares}


def _row_dim(tensor: Tensor, dim: int) -> int:
    """Labels of shape (batch,) beside sequence-first inputs have their rows in their last dimension."""
    return min(dim, tensor.ndim - 1)


def _count_rows(batch: Any, dim: int) -> int:
    lengths = {}
    for path, leaf in leaves(batch):
        if isinstance(leaf, Tensor):
            if leaf.ndim:
                lengths[path] = leaf.size(_row_dim(leaf, dim))
        elif callable(getattr(leaf, "to", None)):
            raise ConfigurationError(
                f'strategy="dp" cannot split {path}, a {type(leaf).__name__}. Make the batch of tensors, '
                'lists, dicts and dataclasses, or use strategy="ddp", which never splits a batch.'
            )
    if not lengths:  # Raw text, say, for the step to tokenise.
        return _longest_column(batch)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{path} has {length}" for path, length in lengths.items())
        raise ConfigurationError(
            f'strategy="dp" splits a batch along dimension {dim}, but its tensors differ in length there: '
            f'{found}. Set DataParallelStrategy(batch_dim=...), or use strategy="ddp", which never splits a batch.'
        )
    return next(iter(lengths.values()))


def _longest_column(batch: Any) -> int:
    if _is_array(batch):
        return len(batch)
    nested = [item for item in (children(batch) or {}).values() if children(item) or _is_array(item)]
    if nested:
        return max(map(_longest_column, nested))
    return len(batch) if isinstance(batch, (list, tuple)) else 1


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, Tensor) and bool(getattr(value, "ndim", 0))


def _is_column(value: Any, rows: int) -> bool:
    """Whether ``value`` holds one item for each row, as a list of captions does, and no tensors."""
    if _is_array(value):
        return len(value) == rows
    if type(value) not in (list, tuple) or len(value) != rows or next(tensors_in(value), None) is not None:
        return False
    # A few fields side by side may happen to be as many as the rows, as in default collation's list of tuples.
    are_fields = all((isinstance(item, (list, tuple)) or _is_array(item)) and len(item) == rows for item in value)
    return not (are_fields and any(type(item) is not type(value) for item in value))


def _cut(value: Any, share: Share, total: int, dim: int) -> Any:
    if isinstance(value, Tensor):
        return value.narrow(_row_dim(value, dim), *share) if value.ndim else value
    if _is_column(value, total):
        return value[share.start : share.start + share.rows]
    items = children(value)
    if items is None:
        return value
    return rebuild(value, {key: _cut(item, share, total, dim) for key, item in items.items()})


def join(outputs: Sequence[Any], rows: Sequence[int], dim: int, weights: Sequence[float] | None = None) -> Any:
    """One output from each replica's, whose shares had ``rows`` rows. Their tensors are on one device.

    Tensors and columns are joined in order. Scalars are averaged with ``weights``, except that integer
    tensors are counts and add up; without ``weights``, scalar tensors are stacked. The rest is the first replica's.
    """
    given = [index for index, output in enumerate(outputs) if output is not None]
    if not given:
        return None
    outputs, rows = [outputs[i] for i in given], [rows[i] for i in given]
    weights = weights and [weights[i] for i in given]
    first = outputs[0]
    if isinstance(first, Tensor):
        if first.ndim:
            return torch.cat(outputs, _joining_dim(outputs, rows, dim))
        if weights is None:
            return torch.stack(outputs)
        return weighted_mean(outputs, weights) if first.is_floating_point() else torch.stack(outputs).sum()
    if isinstance(first, float) and weights and len(set(outputs)) > 1:
        return weighted_mean(outputs, weights)
    if _is_array(first):
        return first.__array_namespace__().concat(outputs)
    if _are_columns(outputs, rows):
        return type(first)(item for output in outputs for item in output)
    items = [children(output) or {} for output in outputs]
    if not items[0]:
        return first
    keys = dict.fromkeys(key for item in items for key in item)
    return rebuild(first, {key: join([item.get(key) for item in items], rows, dim, weights) for key in keys})


def _are_columns(outputs: Sequence[Any], rows: Sequence[int]) -> bool:
    """Lists of one item a row, and lists whose lengths differ, are data. Any other list is structure."""
    if type(outputs[0]) not in (list, tuple):
        return False
    return len({len(output) for output in outputs}) > 1 or all(map(_is_column, outputs, rows))


def _joining_dim(tensors: Sequence[Tensor], rows: Sequence[int], dim: int) -> int:
    """``dim`` if the rows are there, else where they are: a sequence-first model may return (batch, classes)."""
    candidates = (_row_dim(tensors[0], dim), *range(tensors[0].ndim))
    return next((d for d in candidates if [t.size(d) for t in tensors] == rows), candidates[0])


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """The mean of numbers or tensors. A value of weight 0 is left out, as it is often 0/0."""
    total = sum(weights)
    terms = [value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight]
    return sum(terms[1:], terms[0]) if terms else values[0]
