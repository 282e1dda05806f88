"""The Trainer and its loops. ``run.py`` is the life of one call; ``training.py`` and ``automatic.py`` are the heart."""

from torchere.trainer.trainer import Trainer

__all__ = ["Trainer"]
