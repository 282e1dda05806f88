"""Leaving a validation run half done, when the job must end, as if it had not begun."""

import torch
from torch import Tensor, nn

from torchere.accelerators import Accelerator
from torchere.batches.nesting import local_part
from torchere.trainer.loaders import Loaders
from torchere.trainer.snapshots import Snapshot
from torchere.trainer.snapshots.module_state import ListLengths, MetricObjects
from torchere.trainer.snapshots.random_state import RandomState


class Interrupted(Exception):
    """The job must end, and should not spend its last seconds on validation."""


class BeforeValidation(Snapshot):
    """What validation changes, and a later run must find as it was."""

    def __init__(self, accelerator: Accelerator, module: nn.Module, loaders: Loaders, has_start_hooks: bool) -> None:
        super().__init__(RandomState(accelerator, loaders), MetricObjects(module), ListLengths(module))
        self._strategy, self._module = accelerator.training_type_plugin, module
        self._sums = self._sums_of_weights() if has_start_hooks else None

    def _sums_of_weights(self) -> list[Tensor]:
        dense = (p for p in self._module.parameters() if not torch.nn.parameter.is_lazy(p) and not p.is_meta)
        return [local_part(parameter).sum() for parameter in dense]

    def weights_are_swapped(self) -> bool:
        """As by a hook that validates an average. Only its end hooks can swap them back. All ranks ask together."""
        pairs = () if self._sums is None else zip(self._sums, self._sums_of_weights(), strict=False)
        differ = not all(before.equal(now) for before, now in pairs)
        return self._strategy.reduce_boolean_decision(differ, all=False)
