"""What loaders need from a training type, and comparing a value among the ranks."""

import hashlib
import pickle
import struct
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Ranks(Protocol):
    @property
    def data_parallel_rank(self) -> int: ...

    @property
    def data_parallel_size(self) -> int: ...

    @property
    def is_global_zero(self) -> bool: ...

    def sum_data_parallel(self, numbers: Sequence[float]) -> Sequence[float]: ...

    def gather_data_parallel(self, obj: T, purpose: str = ...) -> list[T]: ...

    def broadcast(self, obj: T, src: int = 0) -> T: ...


def gather_unless_alike(value: T, ranks: Ranks, purpose: str) -> list[T]:
    """Every rank's value, for one that is usually the same on all. It is sent only if it is not."""
    return [value] * ranks.data_parallel_size if are_alike(value, ranks) else ranks.gather_data_parallel(value, purpose)


def are_alike(value: Any, ranks: Ranks) -> bool:
    """Whether all ranks have this value. It costs one sum of six numbers, however many ranks there are.

    Equal values that are pickled differently, as tensors are, count as different.
    """
    parts = struct.unpack("3H", hashlib.blake2b(pickle.dumps(value), digest_size=6).digest())
    sums = list(map(round, ranks.sum_data_parallel([*parts, *(part * part for part in parts)])))
    # Numbers are all equal if their variance is 0.
    return all(total**2 == squares * ranks.data_parallel_size for total, squares in zip(sums, sums[3:], strict=False))
