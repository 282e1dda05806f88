"""Combining the ranks' values without sending every rank's to every rank. All ranks call each function together.

``purpose`` names the call if the ranks are out of step.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeVar

import torch

from torchere.distributed import process_group, tree

T = TypeVar("T")

Operation = Literal["sum", "max"]

_DIGEST_PARTS, _BITS = 3, 18  # Their squares, summed over 131,072 ranks, are still exact in float64.


class Ranks(Protocol):
    """What these functions need of a training type."""

    @property
    def world_size(self) -> int: ...

    def reduce_numbers(self, numbers: Sequence[float], operation: Operation, purpose: str) -> list[float]: ...

    def gather_on_rank_zero(self, obj: T) -> list[T] | None: ...

    def broadcast(self, obj: T, src: int = 0) -> T: ...


def on_host(numbers: Sequence[float], operation: Operation, purpose: str) -> list[float]:
    """Each number's sum or maximum over the process group, in float64 and without waiting for a GPU."""
    if operation == "sum" and len(numbers) <= 2 * _DIGEST_PARTS:  # So few travel with the meeting itself.
        return process_group.meet(purpose, numbers)
    process_group.meet(purpose)
    message = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    tree.all_reduce(message, process_group.host_group(), torch.add if operation == "sum" else torch.maximum)
    return message.tolist()


def all_alike(ranks: Ranks, value: Any, purpose: str) -> bool:
    """Whether all ranks have the same plain ``value``, going by a digest of its ``repr``."""
    digest = int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest(), "little")
    parts = [(digest >> index * _BITS) % 2**_BITS for index in range(_DIGEST_PARTS)]
    sums = [int(total) for total in ranks.reduce_numbers([*parts, *(part**2 for part in parts)], "sum", purpose)]
    pairs = zip(sums[:_DIGEST_PARTS], sums[_DIGEST_PARTS:], strict=True)
    return all(total**2 == ranks.world_size * squares for total, squares in pairs)  # Their variance is 0.


def distinct(ranks: Ranks, value: T, purpose: str) -> list[T]:
    """The different plain values that the ranks have, in rank order. Only if there are several does rank 0 hear all."""
    if ranks.world_size == 1 or all_alike(ranks, value, purpose):
        return [value]
    gathered = ranks.gather_on_rank_zero(value) or []
    return ranks.broadcast(list({ascii(other): other for other in gathered}.values()))
