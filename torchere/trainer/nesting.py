"""A run that starts while another is under way, as when a hook validates with a second Trainer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torchere.distributed import metric_sync
from torchere.errors import ConfigurationError
from torchere.plugins.precision import TruePrecisionPlugin
from torchere.running import running_trainers
from torchere.trainer.call import Call
from torchere.trainer.state import TRAIN

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


@contextmanager
def inside_other_runs(trainer: Trainer, call: Call) -> Iterator[None]:
    """Refuse a call that would disturb a run around it. Afterwards, give that run back what the call has borrowed."""
    outer_trainers = running_trainers()
    for outer in outer_trainers:
        if _shares_layers(call, outer):
            _check_can_borrow(trainer, call, outer)
            call.borrows_layers = True
    # A fit starts without gradients and drops them at its end, but the run around it may be accumulating.
    borrowed = call.module.parameters() if call.borrows_layers and call.stage == TRAIN else ()
    gradients = {parameter: parameter.grad for parameter in borrowed}
    for parameter in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for outer in outer_trainers:
            outer.lightning_module.trainer = outer
            if outer.datamodule is not None:
                outer.datamodule.trainer = outer
            if call.borrows_layers:
                metric_sync.install(outer.lightning_module, outer.strategy.gather_data_parallel)


def _shares_layers(call: Call, outer: Trainer) -> bool:
    theirs = outer.lightning_module
    held = {*map(id, theirs.parameters()), *map(id, theirs.buffers()), id(theirs)}
    return not held.isdisjoint(map(id, (*call.module.parameters(), *call.module.buffers(), call.module)))


def _check_can_borrow(trainer: Trainer, call: Call, outer: Trainer) -> None:
    strategy, precision, is_same_module = trainer.strategy, trainer.precision_plugin, call.module is outer.model
    converts = isinstance(precision, TruePrecisionPlugin) or precision.needs_originals
    harms = {
        "train it a second time": call.stage == TRAIN and (is_same_module or strategy.world_size > 1),
        "load other weights into it": call.ckpt_path is not None and is_same_module,
        f"move it to {strategy.root_device}": strategy.root_device != outer.strategy.root_device,
        "start ranks of its own": strategy.world_size not in (1, outer.world_size),
        f"run it under strategy={strategy.strategy_name!r}": not strategy.runs_originals,
        f"convert it to {trainer.precision}": converts and trainer.precision != outer.precision,
    }
    for harm in filter(harms.get, harms):
        raise ConfigurationError(
            f"{call.fn} was called during another Trainer's {outer.state.fn} of this {type(outer.model).__name__}, "
            f"and would {harm}. Give the second Trainer a copy.deepcopy of the module."
        )
