"""What a backward pass is going to reach."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that will get a gradient, in an order that depends only on the shape of the graph."""
    seen: set[Any] = set()
    leaves, waiting = [], [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(child for child, _ in node.next_functions)
            leaves += [node.variable] if hasattr(node, "variable") else []
    return leaves


def fingerprint(value: Any) -> tuple[int, int]:
    """A checksum and its square, to be summed over the ranks."""
    checksum = zlib.crc32(repr(value).encode()) % 2**19  # The sum of its squares stays exact in float64.
    return checksum, checksum * checksum


def is_unanimous(mine: Sequence[float], sums: Sequence[float], world_size: int) -> bool:
    """Summed over W ranks, both parts of a fingerprint are W times a rank's own only if all had the same."""
    return list(sums) == [part * world_size for part in mine]


def agree_and_compare(
    agree: Callable[[Sequence[float]], Sequence[float]], world_size: int, numbers: Sequence[float], value: Any
) -> tuple[Sequence[float], bool]:
    """In one call of ``agree``: the numbers' sums, and whether all ranks have the same ``value``."""
    mine = fingerprint(value)
    *sums, checksums, squares = agree([*numbers, *mine])
    return sums, is_unanimous(mine, (checksums, squares), world_size)
