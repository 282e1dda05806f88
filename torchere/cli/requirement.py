"""jsonargparse, which is optional. Libraries import and subclass LightningCLI in programs that never make one."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

_IS_INSTALLED = find_spec("jsonargparse") is not None

if TYPE_CHECKING or _IS_INSTALLED:
    from jsonargparse import ArgumentParser, Namespace
else:
    from argparse import ArgumentParser, Namespace

__all__ = ["ArgumentParser", "Namespace", "require_jsonargparse"]


def require_jsonargparse() -> None:
    if not _IS_INSTALLED:
        raise ModuleNotFoundError(
            "LightningCLI needs jsonargparse, and so does load_from_checkpoint for a model that it built. "
            "Install the cli extra: pip install 'torchere[cli]'",
            name="jsonargparse",
        )
