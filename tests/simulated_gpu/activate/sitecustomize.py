"""With this folder on PYTHONPATH, every Python process gets the simulated GPU as soon as it has imported torch.

Python runs this file at every start, so it must stay cheap for the processes that never import torch.
"""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_TESTS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))


class _Finder:
    """Finds the package ``simulated_gpu`` without putting all of tests/ on the path, and hooks the import of torch."""

    def __init__(self) -> None:
        self._asking_other_finders = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "simulated_gpu":
            return PathFinder.find_spec(name, [_TESTS])
        if name != "torch" or self._asking_other_finders:
            return None
        self._asking_other_finders = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking_other_finders = False
        if spec is not None and spec.loader is not None:
            _install_after_loading(spec)  # Not now, since the program may only be asking whether torch is there.
        return spec


def _install_after_loading(spec: ModuleSpec) -> None:
    load_torch = spec.loader.exec_module

    def exec_module(module: ModuleType) -> None:
        load_torch(module)
        from simulated_gpu.install import install

        install()

    spec.loader.exec_module = exec_module


sys.meta_path.insert(0, _Finder())
