"""What a checkpoint's hyperparameters may name. A config is the user's own, but a checkpoint may be anyone's."""

import dataclasses
import sys
import threading
import typing
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from importlib import import_module
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchere.cli.class_paths import own_path
from torchere.cli.requirement import Namespace
from torchere.errors import ConfigurationError

_ALWAYS_BUILT = (nn.Module, Optimizer, LRScheduler)
_USED_IN_PARSING = ("docstring_parser", "typeshed_client")


class _NoImports:
    """A finder that refuses this thread's imports, but for jsonargparse's own parts."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if threading.get_ident() != self._thread or name.startswith("jsonargparse."):
            return
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        if any(finder.find_spec(name, path) for finder in others):  # A lazy package asks for names that are no modules.
            raise ImportError(f"A checkpoint may not import {name}. If you trust it, import that module first")


@contextmanager
def no_imports() -> Iterator[None]:
    """jsonargparse imports whatever a string names where the annotation is a class or a callable."""
    for name in _USED_IN_PARSING:
        with suppress(ImportError):
            import_module(name)
    sys.meta_path.insert(0, finder := _NoImports())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def imported_subclass(path: Any, bases: tuple[type, ...]) -> type:
    """The class at ``path``, if the program has imported it, and it derives from one of ``bases``."""
    found, parts = None, own_path(str(path)).split(".")
    for length in range(len(parts) - 1, 0, -1):
        if (module := sys.modules.get(".".join(parts[:length]))) is not None:
            with no_imports(), suppress(ImportError, AttributeError):
                found = reduce(getattr, parts[length:], module)
            break
    if not isinstance(found, type) or not set(bases) & set(found.__mro__):
        _refuse(path, f"no imported subclass of {', '.join(base.__name__ for base in bases)}. If it is one, import it")
    return found


def check(value: Any, owner: type) -> None:
    """Refuse what an argument of ``owner``, parsed but not yet built, may not name."""
    if isinstance(value, Namespace):
        value = value.as_dict()
    if isinstance(value, dict) and "class_path" in value:
        owner = imported_subclass(value["class_path"], (*_annotated_classes(owner), *_ALWAYS_BUILT))
    if isinstance(value, (dict, list, tuple, set, frozenset)):
        for item in value.values() if isinstance(value, dict) else value:
            check(item, owner)
    elif callable(value) and _is_pythons(value):
        _refuse(getattr(value, "__qualname__", value), "part of Python itself. If you trust the file, pass it yourself")


def _refuse(name: Any, reason: str) -> NoReturn:
    raise ConfigurationError(
        f"The checkpoint's hyperparameters name {name}, which is {reason}. Opening a checkpoint runs no other code. "
        "An argument that you give to load_from_checkpoint by keyword is not read from the file."
    )


def _is_pythons(value: Any) -> bool:
    return str(getattr(value, "__module__", None)).partition(".")[0] in sys.stdlib_module_names


def _annotated_classes(cls: type) -> list[type]:
    """Those that its constructors ask for, in unions, containers and dataclasses too. Not ``object`` or the like."""
    waiting: list[Any] = []
    found: list[type] = []
    for base in cls.__mro__:
        waiting += _hints(vars(base).get("__init__"))
    while waiting:
        hint = waiting.pop()
        waiting += hint if isinstance(hint, list) else typing.get_args(hint)
        hint = typing.get_origin(hint) or hint
        if isinstance(hint, type) and not _is_pythons(hint) and hint not in found:
            found.append(hint)
            waiting += _hints(hint) if dataclasses.is_dataclass(hint) else []
    return found


def _hints(annotated: Any) -> list[Any]:
    try:
        return list(typing.get_type_hints(annotated).values())
    except (NameError, TypeError):  # It has none, or one that only a type checker can resolve.
        return []
