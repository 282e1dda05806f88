"""The attributes of a module or a data module from which its hook has made a loader."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from torchere.data.combinations import loaders_in
from torchere.data.marks import mark_of


class Origins:
    """Those that held, when this was made, what the hook ``returned``, one of its ``loaders``, or a part of one."""

    def __init__(self, hook: Callable[..., Any], returned: Any, loaders: list[Any]) -> None:
        self._hook, self._owner, self._returned = hook, getattr(hook, "__self__", None), returned
        self._held = self._in_use(loaders)

    def _attributes(self) -> dict[str, Any]:
        hparams = getattr(self._owner, "hparams", None)
        size = hparams.get("batch_size") if isinstance(hparams, Mapping) else None
        attributes = getattr(self._owner, "__dict__", {}) | {"hparams.batch_size": size}
        return {name: value for name, value in attributes.items() if value is not None}

    def _in_use(self, loaders: list[Any]) -> dict[str, Any]:
        loaders = [part for loader in loaders for part in loaders_in(loader)]
        names = ("dataset", "sampler", "batch_sampler", "collate_fn")
        parts = [getattr(loader, name, None) for loader in loaders for name in names]
        used = set(map(id, [self._returned, *loaders, *parts]))
        sizes = [getattr(part, "batch_size", None) for part in parts]
        return {
            name: value
            for name, value in self._attributes().items()
            if id(value) in used or (self._is_batch_size(name) and type(value) is int and value in sizes)
        }

    def _is_batch_size(self, name: str) -> bool:
        """By Lightning's convention. A module may keep the size of its latest batch under the plain name."""
        return name == "hparams.batch_size" or (name == "batch_size" and not isinstance(self._owner, nn.Module))

    def take_replaced(self, hook: Callable[..., Any], loaders: list[Any]) -> str | None:
        """The name of one that now holds something that the loaders do not use. It is given only once."""
        if hook != self._hook:
            self._hook, self._held = hook, {}
            return "The hook"
        now = self._attributes() if self._held else {}
        for name in self._held.keys() & now:
            if mark_of(now[name]) != mark_of(self._held[name]) and name not in self._in_use(loaders):
                self._held = {}
                return f"{type(self._owner).__name__}.{name}"
        return None
