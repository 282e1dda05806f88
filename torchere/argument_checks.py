"""Checks of one argument of a constructor. Each returns the value in its plain form, or raises a ConfigurationError.

``owner`` is the object under construction, whose class the error names. ``optional=True`` lets None through.
"""

import math
import os
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NoReturn

from torchere.errors import ConfigurationError


def reject(owner: object, name: str, value: Any, fix: str) -> NoReturn:
    """Raise the error for a bad argument. ``fix`` is the rest of a sentence, such as ``"give a list."``."""
    argument = f"{name}={value!r}"
    raise ConfigurationError(f"{argument}: {fix}" if owner is None else f"{type(owner).__name__}({argument}): {fix}")


def whole_number(owner: object, name: str, value: Any, least: float = 0, optional: bool = False) -> Any:
    """An int. ``1e3`` and NumPy's numbers will do."""
    if value is None and optional:
        return None
    number = _as_number(value)
    if number is None or number % 1 != 0 or number < least:
        reject(owner, name, value, f"give a whole number{_bounds(least, math.inf)}.{_hint_for_text(value)}")
    return int(number)


def real_number(
    owner: object, name: str, value: Any, least: float = -math.inf, most: float = math.inf, optional: bool = False
) -> Any:
    """An int or a float from ``least`` to ``most``, both included. Never NaN."""
    if value is None and optional:
        return None
    number = _as_number(value)
    if number is None or not least <= number <= most:
        reject(owner, name, value, f"give a number{_bounds(least, most)}.{_hint_for_text(value)}")
    return number


def flag(owner: object, name: str, value: Any, optional: bool = False) -> Any:
    """A bool. A whole number will do, and None is False unless it is ``optional``. Not text: ``"no"`` would be true."""
    if value is None:
        return None if optional else False
    if not isinstance(plain := _scalar(value), Real) or float(plain) % 1 != 0:
        reject(owner, name, value, f"give True or False.{_hint_for_text(value)}")
    return bool(plain)


def choice(owner: object, name: str, value: Any, allowed: Iterable[Any]) -> Any:
    """The one of ``allowed`` that equals ``value``."""
    options = list(allowed)
    if value not in options:
        reject(owner, name, value, f"choose from {', '.join(map(repr, options))}.")
    return options[options.index(value)]


def text(owner: object, name: str, value: Any, optional: bool = False) -> Any:
    return instance(owner, name, value, str, "a string", optional)


def path(owner: object, name: str, value: Any, optional: bool = False) -> Any:
    """A path or a URL, as it was given."""
    return instance(owner, name, value, (str, os.PathLike), "a path, as a string or a pathlib.Path", optional)


def function(owner: object, name: str, value: Any, optional: bool = False) -> Any:
    if not callable(value) and not (value is None and optional):
        reject(owner, name, value, "give a function.")
    return value


def instance(
    owner: object, name: str, value: Any, kind: type | tuple[type, ...], wanted: str, optional: bool = False
) -> Any:
    """An instance of ``kind``, which the error calls ``wanted``, such as ``"a datetime.timedelta"``."""
    if not isinstance(value, kind) and not (value is None and optional):
        is_the_class = isinstance(value, type) and issubclass(value, kind)
        reject(owner, name, value, f"give {wanted}." + (" This is a class: call it." if is_the_class else ""))
    return value


def checked(check: Callable[..., Any], **options: Any) -> Any:
    """An attribute that is checked whenever it is set, by the constructor or later.

    In a class body: ``patience: int = checked(whole_number, least=0)``.
    """
    return _CheckedAttribute(check, options)


class _CheckedAttribute:
    """It has no ``__get__``, so reading the attribute is a plain look-up in the instance."""

    def __init__(self, check: Callable[..., Any], options: dict[str, Any]) -> None:
        self._check, self._options = check, options

    def __set_name__(self, cls: type, name: str) -> None:
        self._name = name

    def __set__(self, owner: object, value: Any) -> None:
        vars(owner)[self._name] = self._check(owner, self._name, value, **self._options)


def _scalar(value: Any) -> Any:
    """The Python value in a NumPy scalar, or in a tensor or an array of one element."""
    return value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1 else value


def _as_number(value: Any) -> float | None:
    plain = _scalar(value)
    if isinstance(plain, bool) or not isinstance(plain, Real):
        return None
    return plain if isinstance(plain, int) else float(plain)


def _bounds(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least} to {most}" if least > -math.inf else f", {most} or less"
    return f", {least} or more" if least > -math.inf else ""


def _hint_for_text(value: Any) -> str:
    return " This is a string: convert it where the configuration is read." if isinstance(value, str) else ""


def check_prefetch_batches(prefetch_batches: int | None) -> None:
    if prefetch_batches is not None and (type(prefetch_batches) is not int or prefetch_batches < 0):
        raise ConfigurationError(
            f"prefetch_batches={prefetch_batches!r}: give the number of batches to load ahead, or 0 for none."
        )
