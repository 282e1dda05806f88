"""``torchere run``: Python's own command line, under the alias."""

import os
import runpy
import sys
from collections.abc import Sequence

from torchere.alias.switch import as_lightning


def run_script(path: str, arguments: Sequence[str]) -> None:
    _begin(os.path.dirname(os.path.realpath(path)), [path, *arguments])
    runpy.run_path(os.path.abspath(path), run_name="__main__")


def run_module(name: str, arguments: Sequence[str]) -> None:
    _begin(os.getcwd(), [name, *arguments])
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _begin(folder: str, argv: list[str]) -> None:
    sys.argv[:] = argv
    sys.path.insert(0, folder)
    as_lightning()
