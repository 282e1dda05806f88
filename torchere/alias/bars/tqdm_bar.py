"""A bar on tqdm, whose subclasses make their own ``tqdm`` objects."""

import os
import sys
from typing import Any

from tqdm.auto import tqdm

from torchere import argument_checks as check
from torchere.alias.bars.base import ProgressBar, finite
from torchere.module import Module
from torchere.trainer import Trainer

_BARS = ("train_progress_bar", "val_progress_bar", "test_progress_bar", "predict_progress_bar")


class TQDMProgressBar(ProgressBar):
    """It is redrawn every ``refresh_rate`` batches, or ``TQDM_MINITERS`` if that is more. A rate of 0 hides it.

    ``process_position`` moves it down past other programs' bars, and ``leave`` keeps each epoch's on the screen.
    """

    BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"

    train_progress_bar: Any = None
    val_progress_bar: Any = None
    test_progress_bar: Any = None
    predict_progress_bar: Any = None

    def __init__(self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False) -> None:
        super().__init__()
        least = int(float(os.environ.get("TQDM_MINITERS", 0)))
        self.refresh_rate: int = max(check.whole_number(self, "refresh_rate", refresh_rate), least)
        self.process_position: int = check.whole_number(self, "process_position", process_position)
        self._leave: bool = check.flag(self, "leave", leave)
        self.enable()

    def enable(self) -> None:
        vars(self)["is_enabled"] = self.refresh_rate > 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _BARS}

    # What a subclass overrides

    def init_sanity_tqdm(self) -> Any:
        return self._new_bar(self.sanity_check_description, leave=False)

    def init_train_tqdm(self) -> Any:
        return self._new_bar(self.train_description, smoothing=0)

    def init_validation_tqdm(self) -> Any:
        is_below_training = self.trainer.state.fn == "fit"
        return self._new_bar(self.validation_description, line=is_below_training, leave=not is_below_training)

    def init_test_tqdm(self) -> Any:
        return self._new_bar(self.test_description)

    def init_predict_tqdm(self) -> Any:
        return self._new_bar(self.predict_description, smoothing=0)

    def _new_bar(self, description: str, line: int = 0, **options: Any) -> Any:
        position, is_hidden = 2 * self.process_position + line, self.is_disabled or self.trainer.quiet
        shared = {"dynamic_ncols": True, "file": sys.stdout, "bar_format": self.BAR_FORMAT}
        return tqdm(desc=description, position=position, disable=is_hidden, **shared, **options)

    # Training

    def on_train_start(self, *_: Any) -> None:
        self.train_progress_bar = self.init_train_tqdm()

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._leave:
            self.train_progress_bar.close()
            self.train_progress_bar = self.init_train_tqdm()
        _restart(self.train_progress_bar, self.total_train_batches, f"Epoch {trainer.current_epoch}")

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._move(self.train_progress_bar, batch_idx + 1):
            self._show_metrics(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._show_metrics(trainer, pl_module)

    def on_train_end(self, *_: Any) -> None:
        self.train_progress_bar.close()

    # Evaluation

    def on_sanity_check_start(self, *_: Any) -> None:
        self.val_progress_bar = self.init_sanity_tqdm()

    def on_sanity_check_end(self, *_: Any) -> None:
        self.val_progress_bar.close()

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not trainer.sanity_checking:
            self.val_progress_bar = self.init_validation_tqdm()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            title = self.sanity_check_description if trainer.sanity_checking else self.validation_description
            _restart(self.val_progress_bar, self.total_val_batches_current_dataloader, title, dataloader_idx)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._move(self.val_progress_bar, batch_idx // trainer.strategy.data_parallel_size + 1)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._end_pass(self.val_progress_bar)
        if trainer.state.fn == "fit":
            self._show_metrics(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.test_progress_bar = self.init_test_tqdm()

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            total = self.total_test_batches_current_dataloader
            _restart(self.test_progress_bar, total, self.test_description, dataloader_idx)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._move(self.test_progress_bar, batch_idx // trainer.strategy.data_parallel_size + 1)

    def on_test_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._end_pass(self.test_progress_bar)

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.predict_progress_bar = self.init_predict_tqdm()

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            total = self.total_predict_batches_current_dataloader
            _restart(self.predict_progress_bar, total, self.predict_description, dataloader_idx)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._move(self.predict_progress_bar, batch_idx // trainer.strategy.data_parallel_size + 1)

    def on_predict_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._end_pass(self.predict_progress_bar)

    # Drawing

    def print(self, *args: Any, sep: str = " ", flush: bool = False, **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), **kwargs)

    def _move(self, bar: Any, done: int) -> bool:
        """Returns whether it was time to redraw."""
        is_due = self.is_enabled and not bar.disable and (done % self.refresh_rate == 0 or done == bar.total)
        if is_due:
            bar.n = done
            bar.refresh()
        return is_due

    def _show_metrics(self, trainer: Trainer, module: Module) -> None:
        if self.is_enabled:
            metrics = self.get_metrics(trainer, module)
            if self.train_progress_bar is not None and not self.train_progress_bar.disable:
                self.train_progress_bar.set_postfix(metrics)

    def _end_pass(self, bar: Any) -> None:
        if bar is not None:  # A resumed run may be owed only the end of a validation run.
            bar.close()
        self.reset_dataloader_idx_tracker()


def _restart(bar: Any, total: float, title: str, loader_index: int | None = None) -> None:
    bar.reset()
    bar.total = finite(total)
    bar.set_description(title if loader_index is None else f"{title} DataLoader {loader_index}")
