"""Noticing that a module has gained, lost or replaced a part."""

from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

from torch import nn

from torchere.internals.modules import children_of


class Watch:
    """Cheap enough for every step: it walks the module again only after a change.

    ``contents`` lists what else, beside their children, the submodules must still hold.
    """

    def __init__(self, module: nn.Module, contents: Callable[[Iterable[nn.Module]], list[Any]] = lambda _: []) -> None:
        self._module, self._contents = module, contents
        self.parts: list[nn.Module] = [module]
        self._held: list[Any] | None = None

    def has_changed(self) -> bool:
        """Since the latest ``reset``."""
        now = self._look()
        return self._held is None or len(now) != len(self._held) or not all(map(is_, now, self._held))

    def reset(self) -> None:
        self.parts = list(self._module.modules())
        self._held = self._look()

    def _look(self) -> list[Any]:
        return children_of(self.parts) + self._contents(self.parts)
