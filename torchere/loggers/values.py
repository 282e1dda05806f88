"""Hyperparameters and metrics in the forms that loggers store."""

import dataclasses
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torchere.configs import is_config, to_builtin

Params = Mapping[str, Any] | Namespace | None


def as_dict(params: Params) -> dict[Any, Any]:
    return dict(to_builtin(vars(params) if isinstance(params, Namespace) else params or {}))


def readable(value: Any) -> Any:
    """Dicts, lists, numbers and strings."""
    value = to_builtin(value) if is_config(value) else value
    if isinstance(value, (Mapping, Namespace)):
        items = vars(value) if isinstance(value, Namespace) else value
        return {str(key): readable(item) for key, item in items.items()}
    if isinstance(value, (list, tuple)):
        return [readable(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return value if type(value) in (type(None), bool, int, float, str) else str(value)


def flattened(params: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under a path such as ``"encoder/layers/0/width"``."""
    for name, value in params.items():
        if parts := _parts_of(value):
            yield from flattened(parts, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _parts_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, (Mapping, Namespace)):
        return as_dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        return dict(enumerate(value))
    return {}


def merge_dicts(
    dicts: Sequence[Mapping[Any, Any]],
    agg_key_funcs: Mapping[Any, Any] | None = None,
    default_func: Callable[[Sequence[float]], float] = statistics.mean,
) -> dict[Any, Any]:
    """Reduce the values of each key with its function in ``agg_key_funcs``, which nests as the dicts do."""
    merged: dict[Any, Any] = {}
    for key in dict.fromkeys(key for each in dicts for key in each):
        values = [each[key] for each in dicts if each.get(key) is not None]
        own = (agg_key_funcs or {}).get(key)
        if values and isinstance(values[0], Mapping):
            merged[key] = merge_dicts(values, own, default_func)
        else:
            merged[key] = (own or default_func)(values) if values else None
    return merged
