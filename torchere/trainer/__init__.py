"""The Trainer and its loops. ``run.py`` sets one call up, and ``loops/fit.py`` trains."""

from torchere.trainer.trainer import Trainer

__all__ = ["Trainer"]
