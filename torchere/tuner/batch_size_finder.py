"""Trying ever larger batches, until one does not fit into memory."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from torchere import argument_checks as check
from torchere.data.combinations import loaders_in
from torchere.data.loaders import drops_last, length_of
from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError, warn
from torchere.module import Module
from torchere.strategies.distributed import DistributedStrategy
from torchere.trainer import Trainer
from torchere.trainer.call import Call
from torchere.trainer.snapshots import Snapshot
from torchere.trainer.state import TRAIN, VALIDATE, Phase, Stage
from torchere.tuner.attribute import TunedAttribute
from torchere.tuner.finder import Finder, free_memory, leaving_no_trace
from torchere.tuner.lone_rank import LoneRank
from torchere.tuner.runs import run_trial

_WANT_OF_MEMORY = ("out of memory", "can't allocate memory", "CUDNN_STATUS_NOT_SUPPORTED", "STATUS_ALLOC_FAILED")
"""What the messages say where torch has no class for it: on MPS, on the CPU, and in cuDNN and cuBLAS."""


class BatchSizeFinder(Finder):
    """Searches as ``fit``, ``validate``, ``test`` or ``predict`` starts, which goes on with ``optimal_batch_size``.

    To search at other moments, override ``on_fit_start``, and call ``scale_batch_size`` on all ranks in a hook between
    two epochs.
    """

    SUPPORTED_MODES = ("power", "binsearch")
    what = "batch size"

    def __init__(
        self,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> None:
        self._mode: str = check.choice(self, "mode", check.text(self, "mode", mode).lower(), self.SUPPORTED_MODES)
        self._steps_per_trial: int = check.whole_number(self, "steps_per_trial", steps_per_trial, least=1)
        self._init_val: int = check.whole_number(self, "init_val", init_val, least=1)
        self._max_trials: int = check.whole_number(self, "max_trials", max_trials)
        self._batch_arg_name: str = check.text(self, "batch_arg_name", batch_arg_name)
        self._margin: float = check.real_number(self, "margin", margin, least=0, most=1)
        if self._margin == 1:
            check.reject(self, "margin", margin, "give a fraction below 1.")
        self._max_val: int = check.whole_number(self, "max_val", max_val, least=1)
        self.optimal_batch_size: int | None = self._init_val

    def setup(self, trainer: Trainer, pl_module: Module, stage: str | None = None) -> None:
        self._check(trainer, trainer.run.call)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.scale_batch_size(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn == "validate":
            self.scale_batch_size(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.scale_batch_size(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.scale_batch_size(trainer, pl_module)

    def scale_batch_size(self, trainer: Trainer, pl_module: Module) -> None:
        if self._is_turned_off(trainer):
            self.optimal_batch_size = None
        elif not self._is_repeated(trainer):
            self._check_moment(trainer)
            self.optimal_batch_size = size = self._search(trainer)
            self._latest = {"epoch": trainer.current_epoch, "size": size}
            self._set_attribute(trainer)
            trainer.say(f"The batch size is now {size}.")
            if trainer.run.has_sized_a_schedule and trainer.is_global_zero:
                warn(
                    "configure_optimizers has sized a schedule by the number of batches, which the new batch size "
                    "changes. Call Tuner(trainer).scale_batch_size(...) before fit instead."
                )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.optimal_batch_size = state_dict["size"]

    def _attribute(self, module: Module, datamodule: DataModule | None) -> TunedAttribute:
        return TunedAttribute(module, datamodule, (self._batch_arg_name,), "batch_arg_name")

    def _set_attribute(self, trainer: Trainer) -> None:
        """And ask again for the loaders that were made with the old size."""
        assert self.optimal_batch_size is not None
        self._attribute(trainer.lightning_module, trainer.datamodule).set(self.optimal_batch_size)
        loaders, searched = trainer.run.loaders, _stage_of(trainer)
        for stage in (TRAIN, VALIDATE) if searched == TRAIN else (searched,):
            loaders.sources.forget(stage)
            if loaders[stage]:
                loaders.reload(stage)
        for loader in loaders[TRAIN] if searched == TRAIN else ():
            loader.set_epoch(trainer.current_epoch)

    def _check(self, trainer: Trainer, call: Call) -> None:
        self._check_strategy(trainer)
        name = self._batch_arg_name
        if call.sources.is_passed(call.stage):
            raise ConfigurationError(
                f"The batch size of a loader that is passed to {call.fn} cannot be changed. Make it in "
                f"{call.stage.short}_dataloader of the module or a data module, with batch_size=self.{name}."
            )
        if self._attribute(call.module, call.sources.datamodule).held_twice_by(call.module) and trainer.is_global_zero:
            warn(f"{type(call.module).__name__} has both {name} and hparams.{name}. The search sets both to one size.")

    def _check_moment(self, trainer: Trainer) -> None:
        progress, is_in_batch = trainer.progress, trainer.metrics.batch is not None
        if is_in_batch or (_stage_of(trainer) == TRAIN and progress.phase == Phase.BATCHES and progress.rounds):
            raise ConfigurationError(
                "scale_batch_size was called within an epoch, whose loader cannot be replaced. Call it in "
                "on_train_epoch_start."
            )
        if getattr(trainer.strategy.model, "static_graph", False) is True:
            raise ConfigurationError(
                "Under static_graph=True, DDP would take the trials of a BatchSizeFinder for the graph. Call "
                "Tuner(trainer).scale_batch_size(...) before fit instead."
            )

    # The search

    def _search(self, trainer: Trainer) -> int:
        """All ranks get the same result, and nothing else changes."""
        attribute = self._attribute(trainer.lightning_module, trainer.datamodule)
        with leaving_no_trace(trainer, attribute) as before:
            enough, most = self._bounds(trainer, attribute)
            before.restore()
            size = self._largest(partial(self._fits, trainer, attribute, before), enough, most)
        return max(1, int(size * (1 - self._margin))) if self._mode == "binsearch" else size

    def _bounds(self, trainer: Trainer, attribute: TunedAttribute) -> tuple[float, int]:
        """The size at which one round holds all the data, and the largest that may be tried."""
        smaller, loaders = (_loaders_at(trainer, attribute, size) for size in (self._init_val, 2 * self._init_val))
        sizes = [[getattr(loader, "batch_size", None) for loader in each] for each in (smaller, loaders)]
        if loaders and sizes[0] == sizes[1] and None not in sizes[0] and trainer.is_global_zero:
            warn(
                f"{_stage_of(trainer).short}_dataloader() gives the same batch size whatever {attribute.name} is, so "
                f"the search says nothing. Make a new loader in it, with batch_size=self.{attribute.name}."
            )
        ranks = trainer.strategy.data_parallel_size
        shares = {index: length / ranks for index, length in enumerate(map(_samples_in, loaders)) if length}
        with_a_full_round = [max(1, int(share)) for index, share in shares.items() if drops_last(loaders[index])]
        mine = max(shares.values(), default=math.inf), min([self._max_val, *with_a_full_round])
        enough, most = zip(*trainer.strategy.gather_objects(mine, "searching for a batch size"), strict=True)
        return max(enough), min(most)

    def _largest(self, fits: Callable[[int], bool], enough: float, most: int) -> int:
        """Double until a size fails, or halve until one fits. ``"binsearch"`` then closes in on the limit."""
        size, fitting, failing, successes = min(self._init_val, most), 0, math.inf, 0
        while self._max_trials:
            if fits(size):
                fitting, successes = size, successes + 1
            elif (failing := size) == 1:
                raise torch.OutOfMemoryError("Not even a batch of one sample fits into memory.")
            is_found = failing - fitting <= 1 or (failing < math.inf and self._mode == "power")
            if fitting and (is_found or successes >= self._max_trials or fitting >= min(enough, most)):
                return fitting
            lower = max(fitting, 1) if self._mode == "binsearch" else 0
            size = min(2 * fitting, most) if failing == math.inf else int(lower + failing) // 2
        return size

    def _fits(self, trainer: Trainer, attribute: TunedAttribute, before: Snapshot, size: int) -> bool:
        attribute.set(size)
        try:
            self._try(trainer)
            fits_here = True
        except (RuntimeError, MemoryError) as error:
            if not is_oom_error(error):
                raise
            fits_here = False
        before.restore()
        free_memory(trainer)  # Only now has the exception let go of the step's tensors.
        fits = trainer.strategy.reduce_boolean_decision(fits_here, all=True)
        trainer.say(f"Batch size {size} {'fits' if fits else 'runs out of memory'}.")
        return fits

    def _try(self, trainer: Trainer) -> None:
        stage, steps, job = _stage_of(trainer), self._steps_per_trial, trainer.strategy
        settings: dict[str, Any] = {f"limit_{stage.short}_batches": steps}
        if stage == TRAIN:
            settings = {
                "max_steps": trainer.global_step + steps,
                "max_epochs": trainer.current_epoch + steps,
                "limit_train_batches": 1.0,
                "limit_val_batches": steps if trainer.limit_val_batches else 0,
                "val_check_interval": 1.0,
            }
        alone = LoneRank(job) if isinstance(job, DistributedStrategy) or job.world_size > 1 else None
        with alone.cut_off() if alone else nullcontext():
            run_trial(trainer, stage, strategy=alone, **settings)


def is_oom_error(exception: BaseException) -> bool:
    """Whether a smaller batch may avoid it."""
    if isinstance(exception, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(exception, RuntimeError) and any(words in str(exception) for words in _WANT_OF_MEMORY)


def _stage_of(trainer: Trainer) -> Stage:
    return VALIDATE if trainer.validating or trainer.sanity_checking else trainer.run.call.stage


def _loaders_at(trainer: Trainer, attribute: TunedAttribute, size: int) -> list[Any]:
    attribute.set(size)
    opened = trainer.run.call.sources.unasked().open(_stage_of(trainer), trainer)
    return [part for loader, _ in opened for part in loaders_in(loader)]


def _samples_in(loader: Any) -> int | None:
    return length_of(getattr(loader, "dataset", None))
