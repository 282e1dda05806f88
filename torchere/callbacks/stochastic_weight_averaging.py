"""Stochastic weight averaging: ending on the mean of the last epochs' weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from torchere import argument_checks as check
from torchere.batches.nesting import is_shared_out
from torchere.callbacks import batch_norm_epoch
from torchere.callbacks.averaged_copy import AveragedCopy
from torchere.callbacks.base import Callback
from torchere.checkpoint_format import with_plain_keys
from torchere.errors import ConfigurationError, warn
from torchere.module import Module
from torchere.optimization.optimizers import SchedulerConfig

if TYPE_CHECKING:
    from torchere.trainer import Trainer

AverageFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class SWALR(swa_utils.SWALR):
    def state_dict(self) -> dict[str, Any]:
        """Older releases of torch put a function in here, which a checkpoint cannot load safely."""
        return {key: value for key, value in super().state_dict().items() if not callable(value)}


class StochasticWeightAveraging(Callback):
    """Averages the weights with which each epoch starts, and gives the module the average as training ends.

    It begins in the epoch ``swa_epoch_start``, counted from 1, or at that fraction of ``max_epochs``. From then on
    torch's ``SWALR`` replaces the schedulers, and brings each group's rate to ``swa_lrs`` in ``annealing_epochs``.
    A model with batch norm gets one more epoch, which trains nothing and measures the statistics of the average.
    """

    def __init__(
        self,
        swa_lrs: float | list[float],
        swa_epoch_start: int | float = 0.8,
        annealing_epochs: int = 10,
        annealing_strategy: str = "cos",
        avg_fn: AverageFunction | None = None,
        device: torch.device | str | None = "cpu",
    ) -> None:
        self._swa_lrs = self._checked_rates(swa_lrs)
        self._swa_epoch_start: int | float = (
            check.whole_number(self, "swa_epoch_start", swa_epoch_start, least=1)
            if isinstance(swa_epoch_start, Integral)
            else float(check.real_number(self, "swa_epoch_start", swa_epoch_start, least=0, most=1))
        )
        self._annealing_epochs = check.whole_number(self, "annealing_epochs", annealing_epochs)
        self._annealing_strategy = check.choice(self, "annealing_strategy", annealing_strategy, ("cos", "linear"))
        self._avg_fn = check.function(self, "avg_fn", avg_fn, optional=True) or self.avg_fn
        self._device = check.instance(self, "device", device, (torch.device, str), 'a device, such as "cpu"', True)
        self._max_epochs: float = math.inf
        self.momenta: dict[Any, float | None] = {}
        self._changes: ExitStack | None = None
        """Undoes what this has changed in the Trainer and the module for the length of one fit."""
        self._has_batch_norm_epoch = False
        self._start_afresh()

    def _checked_rates(self, given: Any) -> float | list[float]:
        rates = list(given) if isinstance(given, Iterable) else [given]
        if not rates or not all(isinstance(r, Real) and not isinstance(r, Integral) and float(r) > 0 for r in rates):
            check.reject(self, "swa_lrs", given, "give a positive float, or a list with one for each parameter group.")
        return [*map(float, rates)] if isinstance(given, Iterable) else float(given)

    def _start_afresh(self) -> None:
        self.n_averaged: Tensor | None = None
        self._latest_update_epoch = -1
        self._average: AveragedCopy | None = None
        self._saved_average: dict[str, Tensor] | None = None
        self._lightnings_scheduler: dict[str, Any] | None = None
        """In a checkpoint of Lightning's, the callback holds the scheduler's state."""
        self._trained_weights: dict[str, Tensor] | None = None
        """Those that the average replaced as training ended. A resumed run goes on from them."""

    @property
    def swa_start(self) -> int:
        """The index of the first epoch that is averaged."""
        start = self._swa_epoch_start
        if isinstance(start, float) and self._max_epochs == math.inf:
            raise ConfigurationError(
                f"{type(self).__name__}(swa_epoch_start={start}) is a fraction of max_epochs, which is not set. Give "
                "the Trainer max_epochs, or give the epoch as an int."
            )
        return max((start if isinstance(start, int) else int(self._max_epochs * start)) - 1, 0)

    @property
    def swa_end(self) -> float:
        """The index of the last one, which is infinite without ``max_epochs``."""
        return self._max_epochs - 1

    @property
    def _average_model(self) -> nn.Module | None:
        """Subclasses written for Lightning read this."""
        return self._average.model.module if self._average else None

    # The hooks

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        name, limit = type(self).__name__, trainer.max_epochs
        if any(map(is_shared_out, pl_module.parameters())):
            raise ConfigurationError(
                f"{name} copies the whole model, which strategy={trainer.strategy.strategy_name!r} has sharded. Use "
                'strategy="ddp_sharded".'
            )
        if len(trainer.optimizers) != 1:
            raise ConfigurationError(
                f"{name} schedules one optimizer, and there are {len(trainer.optimizers)}. Use WeightAveraging."
            )
        self._max_epochs = math.inf if limit is None or limit < 0 else limit
        if self.swa_start > self.swa_end and not trainer.fast_dev_run and trainer.is_global_zero:
            warn(f"{name} would start after the last epoch, so it averages nothing. Lower swa_epoch_start.")
        if not trainer.global_step and not trainer.ckpt_path:  # The epochs are counted anew.
            self._start_afresh()
        self._changes = ExitStack()
        can_end = self.swa_start <= self.swa_end < math.inf
        self._has_batch_norm_epoch = can_end and self.pl_module_contains_batch_norm(pl_module)
        if self._has_batch_norm_epoch:
            self._changes.callback(setattr, trainer, "max_epochs", limit)
            trainer.max_epochs = int(self._max_epochs) + 1

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._trained_weights is not None and trainer.ckpt_path:
            _load_parameters(pl_module, self._trained_weights)
        self._trained_weights = None
        if self.n_averaged is not None:  # On a resume, the Trainer then loads the scheduler's state.
            self._replace_schedulers(trainer, is_restored=bool(trainer.ckpt_path))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._changes is None:  # A hook has added this callback, or a subclass's on_fit_start has not called ours.
            StochasticWeightAveraging.on_fit_start(self, trainer, pl_module)
        epoch = trainer.current_epoch
        if max(self.swa_start, self._latest_update_epoch + 1) <= epoch <= self.swa_end:
            if self.n_averaged is None:
                self._announce(trainer)
                self._replace_schedulers(trainer, is_restored=False)
                self.n_averaged = torch.tensor(0)
            self.update_parameters(self._average_of(pl_module), pl_module, self.n_averaged, self._avg_fn)
            self._latest_update_epoch = epoch
        elif self._is_measuring(trainer):
            self._begin_batch_norm_epoch(trainer, pl_module)

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._is_measuring(trainer) and not _can_stop_learning(trainer):  # So its updates are undone.
            self.transfer_weights(self._average_of(pl_module), pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        has_measured = self._is_measuring(trainer) and trainer.progress.rounds > 0
        has_measured |= self._has_batch_norm_epoch and trainer.current_epoch > self._max_epochs
        self._undo_changes()
        if self.n_averaged is None or has_measured:
            return
        name = type(self).__name__
        if self._latest_update_epoch < self.swa_end < math.inf:
            trainer.say(f"Training ended before its last epoch, so {name} leaves the weights as they are.")
            return
        self._trained_weights = {key: value.to("cpu", copy=True) for key, value in _parameters_of(pl_module).items()}
        self.transfer_weights(self._average_of(pl_module), pl_module)
        if self.pl_module_contains_batch_norm(pl_module) and not trainer.fast_dev_run and trainer.is_global_zero:
            warn(
                f"Training did not end by max_epochs, so {name} has not measured batch norm's statistics for the "
                "averaged weights. Call torch.optim.swa_utils.update_bn(loader, model)."
            )

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._undo_changes()

    def _undo_changes(self) -> None:
        changes, self._changes = self._changes, None
        if changes:
            changes.close()

    # The learning rate

    def _announce(self, trainer: Trainer) -> None:
        for config in trainer.lr_scheduler_configs:
            news = f"{type(self).__name__} replaces the {type(config.scheduler).__name__} by SWALR"
            if config.interval == "epoch" and config.frequency == 1:
                trainer.say(f"{news}.")
            elif trainer.is_global_zero:
                warn(f"{news}, which steps once an epoch. To keep your own schedule, use WeightAveraging.")

    def _replace_schedulers(self, trainer: Trainer, is_restored: bool) -> None:
        """With ``is_restored``, the optimizer's groups and their rates are still to come from the checkpoint."""
        groups = trainer.optimizers[0].param_groups
        rates: Any = self._swa_lrs if isinstance(self._swa_lrs, list) else [self._swa_lrs] * len(groups)
        if len(rates) < len(groups) or (len(rates) > len(groups) and not is_restored):
            check.reject(self, "swa_lrs", rates, f"give one float, or one for each of the {len(groups)} groups.")
        rates = rates[: len(groups)]
        for group, rate in zip(groups, rates, strict=True):
            group["initial_lr"] = rate
        scheduler = SWALR(trainer.optimizers[0], rates, self._annealing_epochs, self._annealing_strategy)
        vars(scheduler).update(self._lightnings_scheduler or {})
        trainer.lr_scheduler_configs = [SchedulerConfig(scheduler)]

    # The average

    def _average_of(self, module: Module) -> nn.Module:
        if self._average is None or self._average.live is not module:
            self._average = AveragedCopy(module, {"device": self._device, "use_buffers": False})
        self._average.follow()
        if self._saved_average is not None:
            _load_parameters(self._average.model.module, self._saved_average)
            self._saved_average = None
        return self._average.model.module

    @staticmethod
    def avg_fn(averaged_model_parameter: Tensor, model_parameter: Tensor, num_averaged: Tensor) -> Tensor:
        """The running mean."""
        return averaged_model_parameter + (model_parameter - averaged_model_parameter) / (num_averaged + 1)

    @staticmethod
    @torch.no_grad()
    def update_parameters(
        average_model: nn.Module, model: nn.Module, n_averaged: Tensor, avg_fn: AverageFunction
    ) -> None:
        """Add the model's parameters to the average, and count them in ``n_averaged``."""
        for mean, parameter in zip(average_model.parameters(), model.parameters(), strict=True):
            value = parameter.to(mean.device)
            mean.copy_(avg_fn(mean, value, n_averaged.to(mean.device)) if n_averaged else value)
        n_averaged.add_(1)

    @staticmethod
    @torch.no_grad()
    def transfer_weights(src_pl_module: nn.Module, dst_pl_module: nn.Module) -> None:
        for source, target in zip(src_pl_module.parameters(), dst_pl_module.parameters(), strict=True):
            target.copy_(source)

    def state_dict(self) -> dict[str, Any]:
        average = self._saved_average
        if average is None and self._average:
            self._average.follow()
            average = _parameters_of(self._average.model.module)
        return {
            "n_averaged": 0 if self.n_averaged is None else int(self.n_averaged),
            "latest_update_epoch": self._latest_update_epoch,
            "average_model_state": average,
            "trained_weights": self._trained_weights,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._start_afresh()
        if count := state_dict["n_averaged"]:
            self.n_averaged, self._latest_update_epoch = torch.tensor(count), state_dict["latest_update_epoch"]
            self._saved_average = state_dict["average_model_state"]
            self._trained_weights = state_dict.get("trained_weights")
            self._lightnings_scheduler = state_dict.get("scheduler_state")

    # Batch norm

    def _is_measuring(self, trainer: Trainer) -> bool:
        return self._has_batch_norm_epoch and trainer.current_epoch == self._max_epochs and self.n_averaged is not None

    def _begin_batch_norm_epoch(self, trainer: Trainer, module: Module) -> None:
        assert self._changes is not None
        self.transfer_weights(self._average_of(module), module)
        self.reset_batch_norm_and_save_state(module)
        self._changes.callback(self.reset_momenta)
        if _can_stop_learning(trainer):
            self._changes.callback(batch_norm_epoch.stop_learning(module))
            trainer.updates.has_had_a_loss = True  # Or a run that resumes here would be told that its step has none.

    @staticmethod
    def pl_module_contains_batch_norm(pl_module: nn.Module) -> bool:
        return bool(batch_norm_epoch.layers_with_statistics(pl_module))

    def reset_batch_norm_and_save_state(self, pl_module: nn.Module) -> None:
        self.momenta = batch_norm_epoch.reset_statistics(pl_module)

    def reset_momenta(self) -> None:
        for layer, momentum in self.momenta.items():
            layer.momentum = momentum


def _can_stop_learning(trainer: Trainer) -> bool:
    """A manual step makes its own updates, and a replica would not run the step that is assigned to the module."""
    return trainer.lightning_module.automatic_optimization and trainer.strategy.runs_originals


def _parameters_of(module: nn.Module) -> dict[str, Tensor]:
    return with_plain_keys({name: parameter.detach() for name, parameter in module.named_parameters()})


def _load_parameters(module: nn.Module, values: dict[str, Tensor]) -> None:
    """A parameter that was added since keeps its value."""
    for name, parameter in _parameters_of(module).items():
        parameter.copy_(values.get(name, parameter))
