"""Answering imports of Lightning's modules, and questions about its installed version."""

import importlib.abc
import importlib.metadata
import importlib.util
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from torchere.alias import names


class AliasFinder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    """Each module starts empty, and fetches a name from torchere when it is first asked for it."""

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if names.is_module(fullname) else None

    def exec_module(self, module: ModuleType) -> None:
        offered = list(names.offered_by(module.__name__))
        vars(module).update(
            __getattr__=partial(_fetch, module),
            __dir__=offered.copy,
            __all__=[name for name in offered if not name.startswith("_")],
        )

    @classmethod
    def module_for(cls, name: str) -> ModuleType:
        """Made without the import system, which is in the middle of importing this very name."""
        finder = cls()
        finder.exec_module(module := importlib.util.module_from_spec(ModuleSpec(name, finder, is_package=True)))
        return module

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = getattr(context, "name", None)
        for package in names.PACKAGES:
            if wanted is None or wanted.lower().replace("-", "_") == package:
                yield _Installed(package)


def _fetch(module: ModuleType, name: str) -> Any:
    offered = names.offered_by(module.__name__)
    if name in offered:
        return vars(module).setdefault(name, offered[name].load())
    if names.is_module(submodule := f"{module.__name__}.{name}"):
        return importlib.import_module(submodule)
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r} in torchere, which stands in for it")


class _Installed(importlib.metadata.Distribution):
    """What ``importlib.metadata`` reports, whichever version of Lightning is really there, if any."""

    def __init__(self, package: str) -> None:
        self._package = package

    def read_text(self, filename: str) -> str | None:
        name = self._package.replace("_", "-")
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {names.INTERFACE_VERSION}\n"
        return {"METADATA": metadata, "top_level.txt": self._package}.get(filename)

    def locate_file(self, path: str | PathLike[str]) -> Any:
        return Path(__file__).with_name("on_path") / path
