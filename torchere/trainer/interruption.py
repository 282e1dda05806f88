"""Leaving a validation run half done, when the job must end, as if it had not begun."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchere.batches.nesting import local_part
from torchere.metric_objects import metric_states, set_metric_states
from torchere.trainer.random_state import random_state, set_random_state
from torchere.trainer.state import VALIDATE
from torchere.trainer.user_state import list_lengths

if TYPE_CHECKING:
    from torchere.trainer.run import Run


class BeforeValidation:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._validated_at = run.trainer.progress.validated_at
        self._random_state = random_state(run)
        self._metric_states, self._list_lengths = metric_states(run.module), list_lengths(run.module)
        hooks = run.hooks.of[VALIDATE]
        self._sums = self._sums_of_weights() if hooks.start or hooks.epoch_start else None

    def _sums_of_weights(self) -> list[Tensor]:
        dense = (p for p in self._run.module.parameters() if not torch.nn.parameter.is_lazy(p) and not p.is_meta)
        return [local_part(parameter).sum() for parameter in dense]

    def weights_are_swapped(self) -> bool:
        """As by a hook that validates an average. Only its end hooks can swap them back. All ranks ask together."""
        pairs = () if self._sums is None else zip(self._sums, self._sums_of_weights(), strict=False)
        differ = not all(before.equal(now) for before, now in pairs)
        return self._run.trainer.strategy.reduce_boolean_decision(differ, all=False)

    def go_back(self) -> None:
        module = self._run.module
        self._run.trainer.progress.validated_at = self._validated_at
        set_random_state(self._run, self._random_state)
        set_metric_states(module, self._metric_states)
        for name, length in self._list_lengths.items():
            del getattr(module, name)[length:]
