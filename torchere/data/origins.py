"""The attributes of a module or a data module from which its hook has made a loader."""

from collections.abc import Callable, Mapping
from typing import Any

from torchere.data.marks import mark_of


class Origins:
    """Those that held, when this was made, what the hook returned, one of its ``loaders``, or a part of one."""

    def __init__(self, hook: Callable[..., Any], returned: Any, loaders: list[Any]) -> None:
        self._hook, self._owner = hook, getattr(hook, "__self__", None)
        names = ("dataset", "sampler", "batch_sampler", "collate_fn")
        used = [returned, *loaders, *(getattr(loader, name, None) for loader in loaders for name in names)]
        self._sizes = [getattr(loader, "batch_size", None) for loader in loaders]
        self._held = {
            name: value
            for name, value in self._attributes().items()
            if value is not None and (any(value is part for part in used) or self._is_batch_size(name, value))
        }

    def _is_batch_size(self, name: str, value: Any) -> bool:
        """Lightning's convention. A module may also keep the size of its latest batch under the plain name."""
        is_setting = name == "hparams.batch_size" or (name == "batch_size" and not callable(self._owner))
        return is_setting and type(value) is int and value in self._sizes

    def _attributes(self) -> dict[str, Any]:
        hparams = getattr(self._owner, "hparams", None)
        size = hparams.get("batch_size") if isinstance(hparams, Mapping) else None
        return getattr(self._owner, "__dict__", {}) | {"hparams.batch_size": size}

    def take_replaced(self, hook: Callable[..., Any]) -> str | None:
        """The name of one that now holds something else, once. Setting it to None only frees memory."""
        if hook != self._hook:
            self._hook, self._held = hook, {}
            return "The hook"
        now = self._attributes() if self._held else {}
        for name, value in self._held.items():
            if now.get(name) is not None and mark_of(now[name]) != mark_of(value):
                self._held = {}
                return f"{type(self._owner).__name__}.{name}"
        return None
