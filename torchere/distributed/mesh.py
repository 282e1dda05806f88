"""Layouts in which several ranks work on the same batch, as in tensor parallelism."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from torchere.errors import ConfigurationError

T = TypeVar("T")


def one_for_each_batch(of_ranks: Iterable[tuple[int, T]]) -> list[T]:
    """From each rank's ``(data_parallel_rank, value)``, the first value for each data-parallel rank, in order."""
    first: dict[int, T] = {}
    for rank, value in of_ranks:
        first.setdefault(rank, value)
    return [first[rank] for rank in sorted(first)]


def check_layout(strategy: str, size: int, of_ranks: Sequence[int]) -> None:
    """``of_ranks`` is every rank's ``data_parallel_rank``. A wrong one would silently skip or repeat data."""
    is_even = sorted(of_ranks) == sorted([*range(size)] * (len(of_ranks) // size))
    if not is_even or list(dict.fromkeys(of_ranks)) != [*range(size)]:
        raise ConfigurationError(
            f"{strategy} has a data_parallel_size of {size}, and its ranks have the data_parallel_rank "
            f"{list(of_ranks)}. Each number from 0 to {size - 1} must come equally often, and first come in that order."
        )
