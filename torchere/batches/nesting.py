"""Walking the containers that a batch is made of, and rebuilding them with their types."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchere.devices import has_streams

_HOST = torch.device("cpu")


def children(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, index or field name. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """A container of the same type as ``like`` that holds ``items``. ``like`` is not changed."""
    if type(like) is list or isinstance(like, tuple):
        is_namedtuple = hasattr(like, "_fields")
        return type(like)(*items.values()) if is_namedtuple else type(like)(items.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return type(like)(items)  # type: ignore[call-arg]
    new = copy.copy(like)
    if getattr(like, "__dict__", None) is like:  # Its items are its attributes.
        new.__dict__ = new
    elif isinstance(like, MutableMapping) and not isinstance(like, dict):
        # A hand-made mapping keeps its items in a dict, which a shallow copy would share.
        vars(new).update({name: copy.copy(v) for name, v in vars(like).items() if isinstance(v, dict)})
    for key, item in items.items():
        if isinstance(new, (MutableMapping, list)):
            new[key] = item
        else:
            object.__setattr__(new, key, item)  # Serves frozen dataclasses and init=False fields.
    return new


def leaves(value: Any, path: str = "batch") -> Iterator[tuple[str, Any]]:
    """Everything in ``value`` that is no container, each with the expression that reaches it."""
    items = children(value)
    if items is None:
        yield path, value
        return
    subscripted = isinstance(value, (Mapping, list, tuple))
    for key, item in items.items():
        yield from leaves(item, f"{path}[{key!r}]" if subscripted else f"{path}.{key}")


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor))


def is_sharded(value: Any) -> bool:
    """Whether this is a DTensor. Asking torch would import much that most runs never need."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_partitioned(value: Any) -> bool:
    """Whether this is a parameter under DeepSpeed's stage 3, which is empty except while its layer runs."""
    return isinstance(value, Tensor) and hasattr(value, "ds_tensor")


def is_shared_out(value: Any) -> bool:
    """Whether the ranks each hold a share of it, in either way."""
    return is_sharded(value) or is_partitioned(value)


def whole_shape(tensor: Any) -> torch.Size:
    shape: torch.Size = tensor.ds_shape if is_partitioned(tensor) else tensor.shape
    return shape


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of a tensor, outside autograd."""
    tensor = tensor.ds_tensor if is_partitioned(tensor) else tensor
    local: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return local


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy of ``value`` with ``function`` applied to every tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):
        return value._replace(data=function(value.data))
    items = children(value)
    if items is None:
        return value
    return rebuild(value, {key: map_tensors(item, function) for key, item in items.items()})


def map_movables(value: Any, function: Callable[[Any], Any]) -> Any:
    """Like ``map_tensors``, but an object with a ``to`` method of its own is given to ``function`` whole."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_movables(item, function) for item in value])
    if type(value) is PackedSequence:  # Its batch sizes stay on the host.
        fields = {name: item for name, item in value._asdict().items() if name != "batch_sizes"}
        return value._replace(**map_movables(fields, function))
    if not isinstance(value, (Mapping, type)) and callable(getattr(value, "to", None)):
        return function(value)
    items = children(value)
    if items is None:
        return value
    return rebuild(value, {key: map_movables(item, function) for key, item in items.items()})


def move_to_device(batch: Any, device: torch.device) -> Any:
    """A copy of ``batch`` on ``device``. An object with a ``to`` method of its own is asked to move itself."""
    if type(batch) in (list, tuple) and device == _HOST:  # The usual batch on the CPU has nowhere to go.
        for item in batch:
            if type(item) is not Tensor or not item.is_cpu:
                break
        else:
            return batch[:]
    return _move(device, batch) if isinstance(batch, Tensor) else map_movables(batch, partial(_move, device))


def _move(device: torch.device, value: Any) -> Any:
    if isinstance(value, Tensor):
        # A copy to the host must finish before it is read, and MPS does not keep the source alive.
        return value.to(device, non_blocking=has_streams(device.type))
    moved = value.to(device)
    return value if moved is None else moved
