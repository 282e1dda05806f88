"""Names of a package that are imported on first use, so that a program pays only for what it uses."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def on_first_use(
    package: str, places: Mapping[str, str], otherwise: Callable[[str], Any] | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A ``__getattr__`` and a ``__dir__`` for a package. Its submodules are imported on first use too.

    ``places`` gives the submodule of each name, or ``"submodule:Original"`` for an alias. ``otherwise`` is asked for
    any other name. Type checkers need the same imports written out, under ``if TYPE_CHECKING``.
    """
    namespace = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name in places:
            submodule, _, original = places[name].partition(":")
            return namespace.setdefault(name, getattr(import_module(f"{package}.{submodule}"), original or name))
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        if otherwise:
            return otherwise(name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get, lambda: sorted({*namespace, *namespace["__all__"]})


@contextmanager
def collector_paused() -> Iterator[None]:
    """Around imports. They make many objects and no garbage, so each collection that they set off is wasted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
