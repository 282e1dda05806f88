"""A list that reports its changes, so that no step has to look for them."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def _reporting(method: Callable[..., Any]) -> Any:
    def change(self: "WatchedList[Any]", *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        self.on_change()
        return result

    return change


class WatchedList(list[T]):
    """A copy or a pickle of it is a plain list."""

    def __init__(self, items: Iterable[T] = (), on_change: Callable[[], None] = lambda: None) -> None:
        super().__init__(items)
        self.on_change = on_change

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    append, extend, insert = _reporting(list.append), _reporting(list.extend), _reporting(list.insert)
    pop, remove, clear = _reporting(list.pop), _reporting(list.remove), _reporting(list.clear)
    sort, reverse, __iadd__ = _reporting(list.sort), _reporting(list.reverse), _reporting(list.__iadd__)
    __setitem__, __delitem__ = _reporting(list.__setitem__), _reporting(list.__delitem__)
