"""How many of a loader's batches a run takes."""

from collections.abc import Iterator
from typing import Any

from torchere.data.loaders import drops_last
from torchere.errors import ConfigurationError


def apply_limit(available: int | None, limit: float, name: str) -> int | None:
    """An int is a number of batches and a float a fraction. None means that the loader decides."""
    if isinstance(limit, int):
        return limit if available is None else min(limit, available)
    if limit == 1.0:
        return available
    if available is None:
        raise ConfigurationError(
            f"The {name} has no length, so it cannot be limited to the fraction {limit}. "
            "Give the limit as a number of batches."
        )
    if int(available * limit) == 0:
        raise ConfigurationError(
            f"A limit of {limit} leaves none of the {available} batches of the {name}. "
            "Raise it, or give it as a number of batches."
        )
    return int(available * limit)


def empty_error(loader: Any, name: str) -> ConfigurationError:
    if drops_last(loader):
        fix = "With drop_last=True it needs a full batch for every rank: lower batch_size, or turn that off."
    elif isinstance(loader, Iterator):
        fix = "An iterator can be read only once: pass something that starts anew, such as a DataLoader."
    else:
        fix = "Check that its dataset has samples."
    return ConfigurationError(f"The {name} is empty. {fix}")
