"""Training for a while at a rising rate, to see where the loss falls fastest."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.batches.step_output import loss_weight
from torchere.callbacks import Callback
from torchere.data.combinations import loaders_in
from torchere.datamodule import DataModule
from torchere.errors import ConfigurationError, warn
from torchere.module import Module
from torchere.optimization.optimizers import parse
from torchere.trainer import Trainer
from torchere.trainer.snapshots.training_state import OptimizerSettings
from torchere.trainer.state import TRAIN, VALIDATE
from torchere.tuner.attribute import TunedAttribute
from torchere.tuner.finder import Finder, leaving_no_trace
from torchere.tuner.runs import run_trial
from torchere.tuner.sweep import MODES, LearningRateSweep

_SMOOTHING = 0.98


class LearningRateFinder(Finder):
    """Searches as ``fit`` starts, and trains on at the suggested rate. ``optimal_lr`` then has the whole sweep.

    To search at other moments, override ``on_fit_start``, and call ``lr_find`` in another hook on all ranks.
    """

    SUPPORTED_MODES = MODES
    what = "learning rate"

    def __init__(
        self,
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training_steps: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> None:
        self._mode: str = check.choice(self, "mode", check.text(self, "mode", mode).lower(), MODES)
        self._min_lr: float = check.real_number(self, "min_lr", min_lr, least=0)
        self._max_lr: float = check.real_number(self, "max_lr", max_lr, least=0)
        if self._mode == "exponential" and not self._min_lr:
            check.reject(self, "min_lr", min_lr, 'give a rate above 0, or mode="linear".')
        self._num_training_steps: int = check.whole_number(self, "num_training_steps", num_training_steps, least=1)
        self._early_stop_threshold: float | None = check.real_number(
            self, "early_stop_threshold", early_stop_threshold, least=0, optional=True
        )
        self._update_attr: bool = check.flag(self, "update_attr", update_attr)
        self._attr_name: str | None = check.text(self, "attr_name", attr_name, optional=True)
        self.optimal_lr: LearningRateSweep | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.lr_find(trainer, pl_module)

    def lr_find(self, trainer: Trainer, pl_module: Module) -> None:
        if self._is_turned_off(trainer) or self._is_repeated(trainer):
            return
        self._check_strategy(trainer)
        self._attribute(pl_module, trainer.datamodule)
        self.optimal_lr = sweep = self._search(trainer)
        rate = sweep.suggestion() if self._update_attr else None
        results = {name: list(values) for name, values in sweep.results.items()}
        self._latest = {"epoch": trainer.current_epoch, "rate": rate, "results": results}
        self._report(trainer, sweep, rate)
        if rate is not None:
            self._set_attribute(trainer)
            _go_on_at(trainer, rate)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.optimal_lr = self._new_sweep()
        self.optimal_lr.results = {name: list(values) for name, values in state_dict["results"].items()}

    def _new_sweep(self) -> LearningRateSweep:
        return LearningRateSweep(self._mode, self._min_lr, self._max_lr, self._num_training_steps)

    def _attribute(self, module: Module, datamodule: DataModule | None) -> TunedAttribute | None:
        names = (self._attr_name,) if self._attr_name else ("lr", "learning_rate")
        return TunedAttribute(module, datamodule, names, "attr_name") if self._update_attr else None

    def _set_attribute(self, trainer: Trainer) -> None:
        rate = (self._latest or {}).get("rate")
        if rate is not None and (attribute := self._attribute(trainer.lightning_module, trainer.datamodule)):
            attribute.set(rate)

    def _search(self, trainer: Trainer) -> LearningRateSweep:
        """All ranks get the same result, and nothing else changes."""
        if len(trainer.optimizers) != 1 or trainer.state.fn != "fit":
            raise ConfigurationError(
                f"The search for a learning rate needs fit with one optimizer, and this {trainer.state.fn} has "
                f"{len(trainer.optimizers)}. Let configure_optimizers return only the one to tune."
            )
        sweep, steps = self._new_sweep(), self._num_training_steps
        with leaving_no_trace(trainer):
            _warn_of_iterators(trainer)
            if trainer.validating or trainer.sanity_checking:
                trainer.lightning_module.train()
            run_trial(
                trainer,
                TRAIN,
                [_Recorder(sweep, self._early_stop_threshold, trainer.progress.updates)],
                max_steps=trainer.global_step + steps,
                limit_val_batches=steps if trainer.limit_val_batches else 0,
            )
        return sweep

    def _report(self, trainer: Trainer, sweep: LearningRateSweep, rate: float | None) -> None:
        rates, steps = sweep.results["lr"], sweep.num_training
        tried = f"Tried {len(rates)} learning rates" + (f", up to {rates[-1]:.3g}" if rates else "")
        cut_short = f" A rising loss, or the Trainer's max_epochs, ended the search before {steps}."
        chosen = "" if rate is None else f" The learning rate is now {rate:.3g}."
        trainer.say(f"{tried}.{cut_short if len(rates) < steps else ''}{chosen}")


class _Recorder(Callback):
    """Sets each update's rate, and notes the loss of its last batch, as the mean over the ranks."""

    def __init__(self, sweep: LearningRateSweep, stop_factor: float | None, updates_before: int) -> None:
        self._sweep, self._stop_factor, self._updates_before = sweep, stop_factor, updates_before
        self._rate = self._average = 0.0
        self._best: float | None = None
        self._weighted_loss: tuple[float, float] | None = None
        self._is_over = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        self._rate = self._sweep.rate_of(trainer.progress.updates - self._updates_before)
        _set_rate(trainer.optimizers, self._rate)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (batch_idx + 1) % trainer.rounds_per_update:
            return
        loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        weight = 0 if loss is None or trainer.batch_is_borrowed else _weight_of(trainer, outputs)
        # Lightning reports the loss as a share of the update's.
        self._weighted_loss = (float((loss / trainer.rounds_per_update).detach()) if weight else 0), weight

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        mine, self._weighted_loss = self._weighted_loss, None
        if mine is None or self._is_over:  # Several ranks stop one update after they are asked to.
            return
        of_ranks = trainer.strategy.gather_data_parallel(mine, "searching for a learning rate")
        total = sum(weight for _, weight in of_ranks)
        smoothed = math.nan
        if total:
            smoothed = self._smooth(sum(loss * (weight / total) for loss, weight in of_ranks), trainer)
            self._stop_if_diverging(smoothed, trainer)
        self._sweep.results["lr"].append(self._rate)
        self._sweep.results["loss"].append(smoothed)

    def _smooth(self, loss: float, trainer: Trainer) -> float:
        self._average = _SMOOTHING * self._average + (1 - _SMOOTHING) * loss
        return self._average / (1 - _SMOOTHING ** (trainer.progress.updates - self._updates_before + 1))

    def _stop_if_diverging(self, smoothed: float, trainer: Trainer) -> None:
        best, factor = self._best, self._stop_factor
        if best is not None and factor is not None and smoothed > factor * best:
            trainer.should_stop = True
            self._is_over = trainer.progress.has_reached(trainer.min_epochs, trainer.min_steps)
        self._best = smoothed if best is None else min(best, smoothed)


def _warn_of_iterators(trainer: Trainer) -> None:
    sources = trainer.run.call.sources.unasked()
    opened = (pair for stage in (TRAIN, VALIDATE) if sources.is_passed(stage) for pair in sources.open(stage, trainer))
    for loader, settings in opened:
        if any(isinstance(part, Iterator) for part in loaders_in(loader)) and trainer.is_global_zero:
            warn(
                f"The {settings.name} is an iterator, so the batches that the search reads are gone for training. "
                "Pass something that starts anew, such as a DataLoader."
            )


def _weight_of(trainer: Trainer, outputs: Any) -> float:
    size = trainer.metrics.batch[1] if trainer.metrics.batch else None
    weight = loss_weight(outputs, size or 1)
    return float(weight > 0) if trainer.loss_weighting == "equal" else weight


def _set_rate(optimizers: Iterable[Optimizer], rate: float) -> None:
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _go_on_at(trainer: Trainer, rate: float) -> None:
    """A scheduler remembers the rate that it was built with, and many would return to it at their next step.

    So before the first update, the settings are taken from a new call of ``configure_optimizers``.
    """
    module, optimizers, configs = trainer.lightning_module, trainer.optimizers, trainer.lr_scheduler_configs
    if configs and not trainer.global_step:
        with trainer.accelerator.isolated_random_state():
            anew = OptimizerSettings(*parse(module.configure_optimizers(), module.automatic_optimization)).state_dict()
        present = OptimizerSettings(optimizers, configs)
        if anew["groups"] != present.state_dict()["groups"]:
            present.load_state_dict(anew)
            return
    _set_rate(optimizers, rate)
    if configs:
        trainer.say("A scheduler that works from its first rate, as LambdaLR does, will override it at its next step.")
