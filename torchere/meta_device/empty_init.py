"""Building a model whose weights take no memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_is_active: ContextVar[bool] = ContextVar("is_building_empty", default=False)


class _EmptyOnMeta(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.empty and (kwargs or {}).get("device") is None:
            kwargs = (kwargs or {}) | {"device": "meta"}
        return function(*args, **kwargs or {})


@contextmanager
def building_empty() -> Iterator[None]:
    """Put what ``torch.empty`` makes on the meta device. That is how torch's layers make their weights.

    ``torch.device("meta")`` would also take the values of masks and rotary tables, which no checkpoint gives back.
    """
    token = _is_active.set(True)
    try:
        with _EmptyOnMeta():
            yield
    finally:
        _is_active.reset(token)


def is_building_empty() -> bool:
    return _is_active.get()
