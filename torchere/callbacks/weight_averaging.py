"""Validating, saving and ending on an average of the weights."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from torchere.batches.nesting import is_sharded
from torchere.callbacks.base import Callback
from torchere.checkpoint_format import load_weights, with_plain_keys
from torchere.errors import ConfigurationError
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class WeightAveraging(Callback):
    """Keeps torch's ``AveragedModel``, which gets the other keywords, and updates it when ``should_update`` says.

    A checkpoint's ``state_dict`` holds the average, and its ``current_model_state`` the weights in training.
    """

    def __init__(self, device: torch.device | str | int | None = None, use_buffers: bool = True, **kwargs: Any) -> None:
        self._options: dict[str, Any] = {"device": device, "use_buffers": use_buffers} | kwargs
        self._average: AveragedModel | None = None
        self._saved: dict[str, Any] | None = None
        self._is_swapped = False
        self._seen_step = 0
        self._resumed_at_step: int | None = None

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Asked after each update with its index, and after each epoch with that one's."""
        return step_idx is not None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if "current_model_state" in checkpoint:
            self._saved = {key: checkpoint[key] for key in ("current_model_state", "averaging_state")}
        self._resumed_at_step = checkpoint.get("averaged_at_step")

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if any(map(is_sharded, pl_module.parameters())):
            raise ConfigurationError(
                f"{type(self).__name__} copies the whole model, which strategy={trainer.strategy.strategy_name!r} "
                'has sharded. Use strategy="ddp_sharded".'
            )
        self._average, self._is_swapped = AveragedModel(pl_module, **self._options), False
        self._seen_step = trainer.global_step if self._resumed_at_step is None else self._resumed_at_step
        saved, self._saved, self._resumed_at_step = self._saved, None, None
        if saved:  # The module has been given the average, which is now copied.
            self._average.n_averaged.copy_(saved["averaging_state"]["n_averaged"])
            load_weights(pl_module, saved["current_model_state"], pl_module.load_state_dict, trainer.ckpt_path)

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        before, self._seen_step = self._seen_step, trainer.global_step
        if self._average and self._seen_step > before and self.should_update(step_idx=self._seen_step - 1):
            self._average.update_parameters(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._average and trainer.progress.epoch_is_complete and self.should_update(epoch_idx=trainer.current_epoch):
            self._average.update_parameters(pl_module)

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
        if self._average is not None:
            self._average.cpu()

    def _give(self, module: Module, average: bool) -> None:
        """Swap the module's weights with the copy's, unless it has the wanted ones, or there is no average yet."""
        if self._average is None or average == self._is_swapped or not self._average.n_averaged:
            return
        self._is_swapped = average
        own, others = (chain(owner.parameters(), owner.buffers()) for owner in (module, self._average.module))
        for mine, other in zip(own, others, strict=True):
            kept = mine.data.clone()
            mine.data.copy_(other.data)
            other.data.copy_(kept)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if self._average is not None and self._average.n_averaged:
            states = [with_plain_keys(self._average.module.state_dict()), checkpoint["state_dict"]]
            checkpoint["state_dict"], checkpoint["current_model_state"] = states[:: -1 if self._is_swapped else 1]
            checkpoint["averaging_state"] = {"n_averaged": self._average.n_averaged.cpu()}
        if self._average is not None:
            checkpoint["averaged_at_step"] = self._seen_step


class EMAWeightAveraging(WeightAveraging):
    """An exponential moving average, updated every so many steps, and from ``update_starting_at_epoch`` each epoch."""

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
