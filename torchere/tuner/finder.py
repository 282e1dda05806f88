"""What the two finders share: leaving no trace, the strategies that allow that, and resuming."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from torchere.callbacks import Callback
from torchere.errors import ConfigurationError, warn
from torchere.module import Module
from torchere.strategies.distributed import DistributedStrategy
from torchere.trainer import Trainer
from torchere.trainer.snapshots import Snapshot, Stateful
from torchere.trainer.snapshots.random_state import RandomState
from torchere.trainer.snapshots.training_state import StrategyState
from torchere.trainer.state import Phase
from torchere.tuner.user_objects import UserObjects


class Finder(Callback):
    """A checkpoint holds what it has found, and a resumed run takes that over in place of searching again."""

    what: ClassVar[str]
    """What it looks for, in words."""
    _latest: dict[str, Any] | None = None
    """The epoch of the latest search, and what it found as plain values."""
    _resumed_at_step: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return dict(self._latest or {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._latest = dict(state_dict)

    def _start_afresh(self) -> None:
        self._latest = self._resumed_at_step = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if state := checkpoint["callbacks"].get(self.state_key):
            self.load_state_dict(state)
            self._resumed_at_step = checkpoint["global_step"]
            self._set_attribute(trainer)

    def _set_attribute(self, trainer: Trainer) -> None:
        """Give the module or the data module the value that was found."""
        raise NotImplementedError

    def _is_repeated(self, trainer: Trainer) -> bool:
        """Whether a resumed run is calling a hook again in which the saved run has searched."""
        if self._latest is None or trainer.state.fn != "fit" or self._resumed_at_step != trainer.global_step:
            return False
        # A new epoch is in Phase.START for on_fit_start and on_train_start, and has left it for its own start hook.
        is_in_new_epoch = self._latest["epoch"] != trainer.current_epoch and trainer.progress.phase != Phase.START
        return trainer.state.stage is None or not is_in_new_epoch

    def _is_turned_off(self, trainer: Trainer) -> bool:
        if trainer.fast_dev_run and trainer.is_global_zero:
            warn(f"There is no search for a {self.what} under fast_dev_run.")
        return bool(trainer.fast_dev_run)

    def _check_strategy(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        has_shards = not strategy.runs_originals and isinstance(strategy, DistributedStrategy)
        if has_shards or strategy.runs_lazy_devices or strategy.data_parallel_size < strategy.world_size:
            raise ConfigurationError(
                f"The search for a {self.what} cannot run under strategy={strategy.strategy_name!r}, because it needs "
                'the whole model and optimizer on each rank. Search with strategy="ddp" or on one device, and pass the '
                "result on."
            )


@contextmanager
def leaving_no_trace(trainer: Trainer, *more: Stateful) -> Iterator[Snapshot]:
    """Around trials within a run. All is put back even if they fail."""
    run = trainer.run
    owners = [run.module, run.datamodule, *trainer.optimizers, *(c.scheduler for c in trainer.lr_scheduler_configs)]
    plugins: list[Stateful] = [StrategyState(trainer.strategy)]
    plugins += [trainer.precision_plugin] if trainer.state.fn == "fit" else []
    snapshot = Snapshot(UserObjects(owners, [run.call.sources]), RandomState(trainer.accelerator), *plugins, *more)
    try:
        yield snapshot
    finally:
        snapshot.restore()
        free_memory(trainer)


def free_memory(trainer: Trainer) -> None:
    """The parts of a finished trial refer to each other, so only the garbage collector frees their tensors."""
    if (device_type := trainer.strategy.root_device.type) != "cpu":
        gc.collect()
        if empty_cache := getattr(getattr(torch, device_type, None), "empty_cache", None):
            empty_cache()
