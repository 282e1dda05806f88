"""An all-reduce for small messages, along a binary tree of the ranks.

gloo's own goes twice round a ring, which takes 2W hops however small the message is. This takes 2 log2(W), and no rank
talks to more than three others. Every rank gets the root's result, and so the same bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchere.errors import RankError

_TAG = 0
_refusals: list[str] = []


def all_reduce(message: Tensor, group: Any, combine: Callable[..., Any] = torch.add) -> None:
    """In place, on the host. Rank r's parent is (r - 1) // 2."""
    if _refusals:
        raise RankError(_refusals[-1])
    rank, size = group.rank(), group.size()
    children = range(2 * rank + 1, min(2 * rank + 3, size))
    for child in children:
        group.recv([part := torch.empty_like(message)], child, _TAG).wait()
        combine(message, part, out=message)
    if rank:
        group.send([message], (rank - 1) // 2, _TAG).wait()
        group.recv([message], (rank - 1) // 2, _TAG).wait()
    for child in children:
        group.send([message], child, _TAG).wait()


@contextmanager
def refused(reason: str) -> Iterator[None]:
    """Make ``all_reduce`` raise."""
    _refusals.append(reason)
    try:
        yield
    finally:
        _refusals.pop()
