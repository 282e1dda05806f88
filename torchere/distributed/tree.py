"""An all-reduce for small messages, along a binary tree of the ranks.

gloo's own goes twice round a ring, which takes 2W hops however small the message is. This takes 2 log2(W), and no rank
talks to more than three others. Every rank gets the root's result, and so the same bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from torchere.errors import RankError

_TAG = 0
_CALL, _WAIT = methodcaller("__call__"), methodcaller("wait")
_refusals: list[str] = []


def all_reduce(message: Tensor, group: Any, combine: Callable[..., Any] = torch.add) -> None:
    """In place, on the host. Rank r's parent is (r - 1) // 2."""
    if _refusals:
        raise RankError(_refusals[-1])
    rank, size = group.rank(), group.size()
    children = range(2 * rank + 1, min(2 * rank + 3, size))
    parts = [torch.empty_like(message) for _ in children]
    from_below = [partial(group.recv, [part], child, _TAG) for part, child in zip(parts, children, strict=True)]
    combinations = [partial(combine, message, part, out=message) for part in parts]
    up_and_back = [partial(move, [message], (rank - 1) // 2, _TAG) for move in (group.send, group.recv) if rank]
    down = [partial(group.send, [message], child, _TAG) for child in children]
    # All steps run within one call into C, so Ctrl-C cannot land between them. It would leave a transfer half done,
    # which takes the place of a later message, or keeps gloo from shutting down.
    list(chain(_completed(from_below), map(_CALL, combinations), _completed(up_and_back + down)))


def _completed(transfers: list[Any]) -> Iterator[Any]:
    """Starts each and waits for it, when the result is iterated."""
    return map(_WAIT, map(_CALL, transfers))


@contextmanager
def refused(reason: str) -> Iterator[None]:
    """Make ``all_reduce`` raise."""
    _refusals.append(reason)
    try:
        yield
    finally:
        _refusals.pop()
