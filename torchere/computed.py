"""Attributes that are worked out when they are read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class computed(Generic[T]):
    """Like ``property``, but a subclass may assign an attribute of the same name."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]
