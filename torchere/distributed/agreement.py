"""Checking that all ranks hold the same value, with nothing but a sum."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any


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
