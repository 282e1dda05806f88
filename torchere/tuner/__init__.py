"""Finding a learning rate and a batch size."""

from torchere.tuner.batch_size_finder import BatchSizeFinder
from torchere.tuner.lr_finder import LearningRateFinder
from torchere.tuner.sweep import LearningRateSweep
from torchere.tuner.tuner import Tuner

__all__ = ["BatchSizeFinder", "LearningRateFinder", "LearningRateSweep", "Tuner"]
