"""Names for annotations."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

from torchere.optimization.optimizers import SchedulerConfig

STEP_OUTPUT: TypeAlias = Tensor | Mapping[str, Any] | None
TRAIN_DATALOADERS: TypeAlias = Any
EVAL_DATALOADERS: TypeAlias = Any
OptimizerLRScheduler: TypeAlias = Any
LRSchedulerConfig: TypeAlias = SchedulerConfig
