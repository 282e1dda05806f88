"""The Trainer and its loops. ``run.py`` sets one call up, and ``loops/fit.py`` trains."""

from torchere.trainer import transfers  # noqa: F401  It must see the plugins' methods before a program patches them.
from torchere.trainer.trainer import Trainer

__all__ = ["Trainer"]
