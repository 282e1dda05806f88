"""Finding torchere's classes by the paths and the short names that Lightning's configs have for them."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pkgutil import resolve_name
from typing import Any

from torchere.alias import names
from torchere.alias.finder import AliasFinder
from torchere.cli.requirement import Namespace
from torchere.cli.wrong_keys import suggestion
from torchere.errors import ConfigurationError

_PACKAGES = ("accelerators", "callbacks", "loggers", "plugins", "profilers", "strategies")

_KEYS_OF_CLASSES = {
    *("class_path", "help", "model", "data", "lr_scheduler"),
    *("accelerator", "callbacks", "logger", "plugins", "profiler", "strategy"),
}
"""Under these, a string may name a class. Under any other key it may be the user's text, and is left alone."""

_CLASS_NAME = re.compile(r"(\w+\.)*[A-Z]\w*")
"""The capital tells Lightning's classes from a file such as ``lightning.yaml``."""

_BASE_CLASSES = ("Precision", "Strategy")
"""No config builds these, so the short name means another library's class, such as a metric."""


def is_aliased() -> bool:
    return any(isinstance(finder, AliasFinder) for finder in sys.meta_path)


@cache
def _sources() -> dict[str, names.Source]:
    offered = (names.offered_by(f"lightning.pytorch.{package}") for package in _PACKAGES)
    return {name: source for sources in offered for name, source in sources.items()}


def _path(source: names.Source) -> str:
    module = source.place[1:] if source.place.startswith("/") else f"torchere.{source.place}".rstrip(".")
    return f"{module}.{source.name}"


@cache
def built_in_classes() -> dict[str, type]:
    """By Lightning's name. This imports the lazy ones, for jsonargparse knows only the subclasses that exist."""
    found = {}
    for name, source in _sources().items():
        if source.place.partition(".")[0] in (*_PACKAGES, "tuner") or source.place.startswith("alias.bars"):
            with suppress(ImportError, AttributeError):  # It needs a library that is not installed.
                # Source.load moves a class to Lightning's module, which only the alias can import.
                found[name] = source.load() if is_aliased() else resolve_name(_path(source))
    return {name: cls for name, cls in found.items() if isinstance(cls, type)}


def _unambiguous(short_name: str) -> str:
    """jsonargparse looks among subclasses for one of this name. So it misses a second name, and may find two bars."""
    if short_name == "ProgressBar":  # Lightning's draws nothing.
        return "torchere.callbacks.ProgressBar"
    if (cls := built_in_classes().get(short_name)) is None or short_name in _BASE_CLASSES:
        return short_name
    source = _sources()[short_name]
    return _path(source) if cls.__name__ != short_name or source.place.startswith("alias.") else short_name


def own_path(name: str) -> str:
    """The path to import for a class that a config names. What is not Lightning's comes back as it is."""
    module, _, last = name.rpartition(".")
    if not module:
        return _unambiguous(name)
    if module.partition(".")[0] not in names.PACKAGES:
        return name
    offered = names.offered_by(module)
    if last in offered and offered[last].place == "missing":
        offered[last].load()()  # Making one raises the error that says what to use instead.
    if is_aliased():
        return name
    if last not in offered:
        raise ConfigurationError(f"torchere has no class for {name}.{suggestion(last, offered or _sources())}")
    return _path(offered[last])


def translated(value: Any, key: str = "") -> Any:
    """A copy of a config, or of the value of ``key`` in one, with torchere's paths for Lightning's classes."""
    if isinstance(value, str):
        is_class = key.rstrip("+").rpartition(".")[2] in _KEYS_OF_CLASSES and _CLASS_NAME.fullmatch(value)
        return own_path(value) if is_class else value
    if type(value) is list:
        return [translated(item, key) for item in value]
    if type(value) is dict:
        return {name: translated(item, str(name)) for name, item in value.items()}
    if isinstance(value, Namespace):
        copy = value.clone()
        for name, item in value.items():
            copy[name] = translated(item, name)
        return copy
    return value


def translated_flags(words: list[str]) -> Iterator[str]:
    """The same for a command line. A word that holds YAML is translated later, when it is loaded."""
    for previous, word in zip(["", *words], words, strict=False):
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and equals:
            yield f"{flag}={translated(value, flag[2:])}"
        else:
            yield translated(word, previous[2:]) if previous.startswith("--") and "=" not in previous else word
