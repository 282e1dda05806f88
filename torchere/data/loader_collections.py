"""Nested lists, tuples and mappings of loaders, and telling them from a list of batches."""

from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchere.batches.nesting import children, leaves, rebuild

_PLAIN = (int, float, str)


def is_collection_of_loaders(given: Any) -> bool:
    """For what the Trainer is given. Any other list is one loader, whose items are batches."""
    if isinstance(given, Mapping):
        return True
    if not isinstance(given, (list, tuple)):
        return False
    if any(isinstance(part, DataLoader) for part in given):
        return True
    # The first item settles it for a long list of batches.
    return _holds_loaders(given[:1]) and _holds_loaders(given)


def flatten(collection: Any) -> list[Any]:
    """Its loaders, depth first."""
    return list(_loaders_in(collection, is_outermost=True))


def unflatten(collection: Any, values: Iterable[Any]) -> Any:
    """A collection of the same shape and types, with these values in the places of its loaders."""
    return _filled(collection, iter(values), is_outermost=True)


def picked_like(collection: Any, filled: Any, is_outermost: bool = True) -> list[Any]:
    """The values in what ``unflatten`` has made of this collection."""
    if (parts := _parts_of(collection, is_outermost)) is None:
        return [filled]
    return [value for key, part in parts.items() for value in picked_like(part, filled[key], is_outermost=False)]


def _loaders_in(value: Any, is_outermost: bool = False) -> Iterator[Any]:
    if (parts := _parts_of(value, is_outermost)) is None:
        yield value
    else:
        for part in parts.values():
            yield from _loaders_in(part)


def _filled(value: Any, values: Iterator[Any], is_outermost: bool = False) -> Any:
    if (parts := _parts_of(value, is_outermost)) is None:
        return next(values)
    return rebuild(value, {key: _filled(part, values) for key, part in parts.items()})


def _parts_of(value: Any, is_outermost: bool) -> dict[Any, Any] | None:
    """None for a loader. A list of numbers or strings is one, and so is an inner list of batches."""
    if isinstance(value, Mapping):
        return children(value)
    if not isinstance(value, (list, tuple)) or all(isinstance(item, _PLAIN) for item in value):
        return None
    first = [leaf for _, leaf in leaves(value[0])]
    is_of_batches = not any(map(_is_loader, first)) and not all(isinstance(leaf, _PLAIN) for leaf in first)
    return None if is_of_batches and not is_outermost else children(value)


def _holds_loaders(value: Any) -> bool:
    found = [leaf for _, leaf in leaves(value)]
    return any(isinstance(leaf, DataLoader) for leaf in found) or (bool(found) and all(map(_is_loader, found)))


def _is_loader(value: Any) -> bool:
    """A batch may be iterable too, as a tensor is, but it can then be indexed or moved to a device."""
    if isinstance(value, (DataLoader, IterableDataset, range)):
        return True
    is_batch = isinstance(value, Set) or hasattr(value, "__getitem__") or hasattr(value, "to")
    return isinstance(value, Iterable) and not is_batch
