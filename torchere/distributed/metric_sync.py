"""Letting torchmetrics objects sync when the ranks saw different numbers of batches, or none.

Their own sync gathers each tensor of a list state in turn, which hangs on lists of unequal length, and
guesses the shape and dtype of a rank without data. So we gather each metric's whole state at once.

They also sync whenever a process group exists, so a Trainer that runs alone inside a job must stop them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from torchere.batches.nesting import move_to_device
from torchere.internals.torchmetrics import replace_sync, replaced_sync, restore_sync, state_reductions
from torchere.metric_objects import is_composed_metric, is_metric

Gather = Callable[[Any, str], list[Any]]
"""A training type's ``gather_data_parallel``."""


def install(module: nn.Module, gather: Gather) -> None:
    for metric in filter(is_metric, module.modules()) if dist.is_available() and dist.is_initialized() else ():
        is_stock = replaced_sync(metric) is None and metric.dist_sync_fn is None and metric.process_group is None
        if is_stock and not is_composed_metric(metric):  # That has no state of its own, and its operands sync.
            replace_sync(metric, partial(_sync, metric, gather))


def remove(module: nn.Module) -> None:
    for metric in filter(is_metric, module.modules()):
        if getattr(replaced_sync(metric), "func", None) is _sync:
            restore_sync(metric)


def _sync(metric: Any, gather: Gather, *_: Any, **__: Any) -> None:
    reductions = state_reductions(metric)
    mine = move_to_device({name: getattr(metric, name) for name in reductions}, torch.device("cpu"))
    gathered = gather((metric.update_called, mine), f"{type(metric).__name__}.compute()")
    if len(gathered) == 1:
        return
    states = [state for updated, state in gathered if updated] or [state for _, state in gathered]
    for name, reduction in reductions.items():
        parts = move_to_device([state[name] for state in states], metric.device)
        merged = [item for part in parts for item in part] if isinstance(parts[0], list) else torch.stack(parts)
        setattr(metric, name, reduction(merged) if reduction and len(merged) else merged)
