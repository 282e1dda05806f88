"""Showing how far a run has come."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.base import Callback
from torchere.callbacks.batch_counts import BatchCounts
from torchere.computed import computed
from torchere.console import is_notebook, open_console, printable
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


@dataclass
class _Task:
    title: str
    total: float
    done: int = 0
    began: float = field(default_factory=time.monotonic)
    counted: int = 0
    """Batches since ``began``. A resumed epoch has more ``done``."""


class ProgressBar(BatchCounts, Callback):
    """A live bar in a terminal, and a live line in a notebook. In a file, a plain line every ``log_interval`` seconds.

    Logged values are read from the device only when they are drawn.
    """

    monitors_metrics = True  # So that an epoch's line shows what the module logs at its end.
    is_enabled = True
    refresh_interval: float = checked(check.real_number, least=0)
    log_interval: float = checked(check.real_number, least=0)

    train_description = "Training"
    sanity_check_description = "Sanity check"
    validation_description = "Validation"
    test_description = "Test"
    predict_description = "Prediction"

    def __init__(self, refresh_interval: float = 0.2, log_interval: float = 30.0) -> None:
        self.refresh_interval = refresh_interval
        self.log_interval = log_interval
        self._tasks: list[_Task] = []
        self._console: Any = None
        self._live: Any = None
        self._open_line = 0
        """The length of the line that a notebook shows, and that the next one overwrites."""
        self._next_draw = float("inf")

    @computed
    def is_disabled(self) -> bool:
        return not self.is_enabled

    def enable(self) -> None:
        """Show bars again, from the next epoch or stage on."""
        self.is_enabled = True

    def disable(self) -> None:
        """Called on every rank but the first as a run starts."""
        self.is_enabled = False

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        vars(self)["trainer"] = trainer  # A subclass may have a property of this name.
        if not trainer.is_global_zero:
            self.disable()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "trainer"}

    def print(self, *args: Any, **kwargs: Any) -> None:
        """``print``, without breaking the bar. ``Module.print`` comes here."""
        print(*args, **kwargs)

    def get_metrics(self, trainer: Trainer, pl_module: Module) -> dict[str, Any]:
        """What to show beside the bar: the latest loss, and all that was logged with ``prog_bar=True``."""
        loss = trainer.metrics.latest_loss if trainer.state.fn == "fit" else None
        return ({} if loss is None else {"loss": float(loss)}) | trainer.progress_bar_metrics

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._tasks.clear()
        last = (trainer.max_epochs or 0) - 1
        title = f"Epoch {trainer.current_epoch}" + (f"/{last}" if last >= 0 else "")
        self._begin(trainer, _Task(title, trainer.num_training_batches))

    def on_train_round_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._tasks:
            task = self._tasks[-1]
            task.done, task.counted = trainer.progress.rounds, task.counted + 1
            if time.monotonic() >= self._next_draw:
                self._draw(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if time.monotonic() >= self._next_draw:
            self._draw(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._finish(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.sanity_checking:
            self._begin(trainer, _Task(self.sanity_check_description, sum(trainer.num_sanity_val_batches)))
        else:
            self._begin(trainer, _Task(self.validation_description, sum(trainer.num_val_batches)))

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._begin(trainer, _Task(self.test_description, sum(trainer.num_test_batches)))

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._begin(trainer, _Task(self.predict_description, sum(trainer.num_predict_batches)))

    def _advance(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._tasks:
            self._tasks[-1].done += 1
            self._tasks[-1].counted += 1
            if time.monotonic() >= self._next_draw:
                self._draw(trainer)

    def _end_evaluation(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn != "fit":
            self._finish(trainer)
        elif self._tasks:
            self._tasks.pop()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _advance
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._close()

    def _begin(self, trainer: Trainer, task: _Task) -> None:
        if not trainer.speaks or not self.is_enabled:
            return
        self._tasks.append(task)
        if self._console is None:
            self._console = open_console()
            self._next_draw = time.monotonic() + self.log_interval
            if is_notebook():
                self._draw(trainer)
            elif self._console.is_interactive:
                from rich.live import Live

                # Drawn from the loop: a drawing thread could hold a lock just as a loader forks its workers.
                self._live = Live(console=self._console, auto_refresh=False)
                self._live.start()
                self._draw(trainer)

    def _draw(self, trainer: Trainer) -> None:
        if not self.is_enabled:
            self._close()
            return
        if self._tasks and trainer.training:  # A hook may have changed the loader since the epoch began.
            self._tasks[0].total = trainer.num_training_batches
        values = self.get_metrics(trainer, trainer.lightning_module)
        shown = printable("  ".join(f"{name} {_short(value)}" for name, value in values.items()))
        if self._live:
            self._live.update(_bars(self._tasks, shown), refresh=True)
        elif self._tasks:
            line = f"{self._tasks[-1].title}  {_status(self._tasks[-1])}  {shown}".rstrip()
            if is_notebook():
                print(f"\r{line:{self._open_line}}" if self._open_line else line, end="", flush=True)
                self._open_line = len(line)
            else:
                print(line, flush=True)
        is_live = self._live or is_notebook()
        self._next_draw = time.monotonic() + (self.refresh_interval if is_live else self.log_interval)

    def _finish(self, trainer: Trainer) -> None:
        if self._tasks:
            self._draw(trainer)
        self._close()

    def _close(self) -> None:
        if self._live:
            self._live.stop()
        if self._open_line:
            print(flush=True)
            self._open_line = 0
        self._tasks, self._console, self._live, self._next_draw = [], None, None, float("inf")


class TQDMProgressBar(ProgressBar):
    """The same bar, under Lightning's names. It is redrawn by the clock, and a ``refresh_rate`` of 0 hides it."""

    def _checked_rate(self, name: str, value: Any) -> Any:
        rate = check.real_number(self, name, value, least=0)
        self.is_enabled = rate > 0
        return rate

    refresh_rate: float = checked(_checked_rate)

    def __init__(self, refresh_rate: int = 1) -> None:
        super().__init__()
        self.refresh_rate = refresh_rate


RichProgressBar = TQDMProgressBar


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _status(task: _Task) -> str:
    rate = task.counted / max(time.monotonic() - task.began, 1e-9)
    if task.total == float("inf"):
        return f"{task.done}  {rate:.1f}/s"
    left = (
        f"  {timedelta(seconds=round((task.total - task.done) / rate))} left" if rate and task.done < task.total else ""
    )
    return f"{task.done}/{task.total}  {rate:.1f}/s{left}"


def _bars(tasks: list[_Task], values: str) -> Any:
    from rich.console import Group
    from rich.progress_bar import ProgressBar as Bar
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for task in tasks:
        bar = Bar(total=None if task.total == float("inf") else task.total, completed=task.done, width=28)
        grid.add_row(task.title, bar, _status(task))
    return Group(grid, Text(values)) if values else grid
