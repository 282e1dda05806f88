"""Validating, saving and ending on an average of the weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.batches.nesting import is_shared_out
from torchere.callbacks.averaged_copy import AveragedCopy
from torchere.callbacks.overrides import ActsAfterRounds
from torchere.checkpoint_format import load_weights, with_plain_keys
from torchere.errors import ConfigurationError
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class WeightAveraging(ActsAfterRounds):
    """Keeps torch's ``AveragedModel``, which gets the other keywords, and updates it when ``should_update`` says.

    A checkpoint's ``state_dict`` holds the average, and its ``current_model_state`` the weights in training.
    """

    def __init__(self, device: torch.device | str | int | None = None, use_buffers: bool = True, **kwargs: Any) -> None:
        for name, value in kwargs.items():
            if name not in ("avg_fn", "multi_avg_fn"):
                check.reject(self, name, value, "there is no such argument. The others are avg_fn and multi_avg_fn.")
            check.function(self, name, value, optional=True)
        if kwargs.get("avg_fn") and kwargs.get("multi_avg_fn"):
            check.reject(self, "avg_fn", kwargs["avg_fn"], "give this or multi_avg_fn, not both.")
        own = {"device": self._checked_device(device), "use_buffers": check.flag(self, "use_buffers", use_buffers)}
        self._options: dict[str, Any] = own | kwargs
        self._start_afresh()

    def _checked_device(self, device: Any) -> Any:
        if device is None or (isinstance(device, int) and device >= 0):  # An index means nothing without a GPU.
            return device
        try:
            return torch.device(device)
        except (RuntimeError, TypeError):
            check.reject(self, "device", device, 'give a device, such as "cpu", or None for the module\'s.')

    def _start_afresh(self) -> None:
        self._average: AveragedCopy | None = None
        self._saved: dict[str, Any] | None = None
        self._is_swapped = self._is_training = False
        self._seen_step = 0
        self._resumed_at_step: int | None = None

    @property
    def _average_model(self) -> AveragedModel | None:
        """Programs written for Lightning read the average here."""
        return self._average.model if self._average else None

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Asked after each update with its index, and after each epoch with that one's."""
        return step_idx is not None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if "current_model_state" in checkpoint:
            self._saved = {key: checkpoint[key] for key in ("current_model_state", "averaging_state")}
        self._resumed_at_step = checkpoint.get("averaged_at_step")

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._is_training:  # A subclass's on_fit_start has not called ours.
            self._start(trainer, pl_module)

    def _start(self, trainer: Trainer, pl_module: Module) -> None:
        if any(map(is_shared_out, pl_module.parameters())):
            raise ConfigurationError(
                f"{type(self).__name__} copies the whole model, which strategy={trainer.strategy.strategy_name!r} "
                'has sharded. Use strategy="ddp_sharded".'
            )
        self._average, self._is_swapped, self._is_training = AveragedCopy(pl_module, self._options), False, True
        self._seen_step = trainer.global_step if self._resumed_at_step is None else self._resumed_at_step
        saved, self._saved, self._resumed_at_step = self._saved, None, None
        if saved:  # The module has been given the average, which is now copied.
            self._average.model.n_averaged.copy_(saved["averaging_state"]["n_averaged"])
            load_weights(pl_module, saved["current_model_state"], pl_module.load_state_dict, trainer.ckpt_path)

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._is_training:  # A hook has added this callback to a running Trainer.
            self._start(trainer, pl_module)
            self._seen_step -= not trainer.updates.pending
        before, self._seen_step = self._seen_step, trainer.global_step
        if self._average and self._seen_step > before and self.should_update(step_idx=self._seen_step - 1):
            self._warn_if_batch_end_was_held_back(trainer)
            self._average.update()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._average and trainer.progress.epoch_is_complete and self.should_update(epoch_idx=trainer.current_epoch):
            self._average.update()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn == "fit":
            self._give(pl_module, average=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn == "fit":
            self._give(pl_module, average=False)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._give(pl_module, average=True)
        self._leave_device()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._leave_device()

    def _leave_device(self) -> None:
        self._is_training = False
        if self._average is not None:
            self._average.model.cpu()

    def _give(self, module: Module, average: bool) -> None:
        """Swap the module's weights with the copy's, unless it has the wanted ones, or there is no average yet."""
        if self._average is not None and average != self._is_swapped and self._average.model.n_averaged:
            self._is_swapped = average
            self._average.swap()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if self._average is None or self._average.live is not pl_module:  # Another model is being evaluated.
            return
        if count := self._average.model.n_averaged:
            if self._is_training:
                self._average.follow()
            states = [with_plain_keys(self._average.model.module.state_dict()), checkpoint["state_dict"]]
            checkpoint["state_dict"], checkpoint["current_model_state"] = states[:: -1 if self._is_swapped else 1]
            checkpoint["averaging_state"] = {"n_averaged": count.cpu()}
        checkpoint["averaged_at_step"] = self._seen_step


class EMAWeightAveraging(WeightAveraging):
    """An exponential moving average, updated every so many steps, and from ``update_starting_at_epoch`` each epoch."""

    decay: float = checked(check.real_number, least=0, most=1)
    update_every_n_steps: int = checked(check.whole_number)
    update_starting_at_step: float | None = checked(check.real_number, least=0, optional=True)
    update_starting_at_epoch: float | None = checked(check.real_number, least=0, optional=True)

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
    ) -> None:
        super().__init__(device, use_buffers, multi_avg_fn=self._blend)
        self.decay = decay
        self.update_every_n_steps = update_every_n_steps
        self.update_starting_at_step = update_starting_at_step
        self.update_starting_at_epoch = update_starting_at_epoch

    def _blend(self, *tensors: Any) -> None:
        get_ema_multi_avg_fn(self.decay)(*tensors)  # Not kept, because a spawned rank could not unpickle it.

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        if step_idx is None:
            return self.update_starting_at_epoch is not None and (epoch_idx or 0) >= self.update_starting_at_epoch
        every = self.update_every_n_steps
        return every > 0 and step_idx % every == 0 and step_idx >= (self.update_starting_at_step or 0)
