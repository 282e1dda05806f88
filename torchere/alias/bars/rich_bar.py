"""A bar on rich's ``Progress``, with a theme and columns that a subclass chooses."""

from dataclasses import dataclass
from typing import Any

from rich import progress
from rich.console import Console
from rich.style import Style
from rich.text import Text

from torchere import argument_checks as check
from torchere.alias.bars.base import ProgressBar, finite
from torchere.console import printable
from torchere.module import Module
from torchere.trainer import Trainer


@dataclass
class RichProgressBarTheme:
    """rich's styles for the parts of a line, and how the metrics are written."""

    description: str | Style = ""
    progress_bar: str | Style = "bar.complete"
    progress_bar_finished: str | Style = "bar.finished"
    progress_bar_pulse: str | Style = "bar.pulse"
    batch_progress: str | Style = ""
    time: str | Style = "dim"
    processing_speed: str | Style = "dim"
    metrics: str | Style = "italic"
    metrics_text_delimiter: str = " "
    metrics_format: str = ".3f"


class _Column(progress.ProgressColumn):
    def __init__(self, text_of: Any, style: str | Style) -> None:
        super().__init__()
        self._text_of, self._style = text_of, style

    def render(self, task: progress.Task) -> Text:
        return Text(self._text_of(task), self._style)


def _count(task: progress.Task) -> str:
    return f"{task.completed:.0f}/{'--' if task.total is None else f'{task.total:.0f}'}"


def _times(task: progress.Task) -> str:
    spans = (task.finished_time if task.finished else task.elapsed, task.time_remaining)
    clock = ("-:--" if seconds is None else f"{int(seconds) // 60}:{int(seconds) % 60:02}" for seconds in spans)
    return " / ".join(clock)


def _speed(task: progress.Task) -> str:
    return f"{task.speed or 0:.2f}it/s"


class RichProgressBar(ProgressBar):
    """It is redrawn every ``refresh_rate`` batches, and 0 hides it. ``leave`` keeps each epoch's line on the screen.

    ``console_kwargs`` go to rich's ``Console``.
    """

    progress: Any = None
    train_progress_bar_id: Any = None
    val_sanity_progress_bar_id: Any = None
    val_progress_bar_id: Any = None
    test_progress_bar_id: Any = None
    predict_progress_bar_id: Any = None

    def __init__(
        self,
        refresh_rate: int = 1,
        leave: bool = False,
        theme: RichProgressBarTheme | None = None,
        console_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.refresh_rate: int = check.whole_number(self, "refresh_rate", refresh_rate)
        self.theme = theme or RichProgressBarTheme()
        self._leave: bool = check.flag(self, "leave", leave)
        self._console_options = console_kwargs or {}
        self._evaluation_task: Any = None
        self.enable()

    def enable(self) -> None:
        vars(self)["is_enabled"] = self.refresh_rate > 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"progress": None}

    def configure_columns(self, trainer: Trainer) -> list[Any]:
        """The metrics follow these."""
        theme = self.theme
        return [
            _Column(lambda task: task.description, theme.description),
            progress.BarColumn(
                complete_style=theme.progress_bar,
                finished_style=theme.progress_bar_finished,
                pulse_style=theme.progress_bar_pulse,
            ),
            _Column(_count, theme.batch_progress),
            _Column(_times, theme.time),
            _Column(_speed, theme.processing_speed),
        ]

    def refresh(self) -> None:
        if self._is_drawing:
            self.progress.refresh()

    # Training

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        title = f"Epoch {trainer.current_epoch}" + (f"/{n - 1}" if (n := trainer.max_epochs or 0) > 0 else "")
        if self._leave:
            self._close()
        if self._is_drawing and self.train_progress_bar_id is not None:
            self.progress.reset(self.train_progress_bar_id, total=finite(self.total_train_batches), description=title)
        else:
            self.train_progress_bar_id = self._add_line(trainer, title, self.total_train_batches)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._move(self.train_progress_bar_id, batch_idx + 1):
            self._show_metrics(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._show_metrics(trainer, pl_module)

    # Evaluation

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.sanity_checking:
            total = sum(trainer.num_sanity_val_batches)
            self.val_sanity_progress_bar_id = self._start_pass(trainer, self.sanity_check_description, total)
        else:
            total = sum(trainer.num_val_batches)
            self.val_progress_bar_id = self._start_pass(trainer, self.validation_description, total)

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.test_progress_bar_id = self._start_pass(trainer, self.test_description, sum(trainer.num_test_batches))

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        total = sum(trainer.num_predict_batches)
        self.predict_progress_bar_id = self._start_pass(trainer, self.predict_description, total)

    def _start_pass(self, trainer: Trainer, title: str, total: float) -> Any:
        self._evaluation_task, self._evaluated = self._add_line(trainer, title, total), 0
        return self._evaluation_task

    def _count_batch(self, *_: Any, **__: Any) -> None:
        self._evaluated += 1
        if self._move(self._evaluation_task, self._evaluated):
            self.refresh()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _count_batch

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._is_drawing and trainer.state.fn == "fit":
            self.progress.update(self._evaluation_task, visible=False)
            self._show_metrics(trainer, pl_module)

    # Drawing

    @property
    def _is_drawing(self) -> bool:
        return self.progress is not None and self.progress.live.is_started

    def _add_line(self, trainer: Trainer, title: str, total: float) -> Any:
        if not self.is_enabled or not trainer.speaks:
            return None
        if not self._is_drawing:
            metrics = _Column(lambda task: task.fields.get("metrics", ""), self.theme.metrics)
            # Drawn from the loop: a drawing thread could hold a lock just as a loader forks its workers.
            options: dict[str, Any] = {"console": Console(**self._console_options), "auto_refresh": False}
            self.progress = progress.Progress(*self.configure_columns(trainer), metrics, **options)
            self.train_progress_bar_id = None
            self.progress.start()
        return self.progress.add_task(title, total=finite(total))

    def _move(self, task: Any, done: int) -> bool:
        """Returns whether it is time to redraw."""
        if task is None or not self._is_drawing or not self.is_enabled:
            return False
        self.progress.update(task, completed=done)
        return done % self.refresh_rate == 0

    def _show_metrics(self, trainer: Trainer, module: Module) -> None:
        if not self._is_drawing:
            return
        theme, values = self.theme, self.get_metrics(trainer, module)
        texts = {name: format(v, theme.metrics_format if isinstance(v, float) else "") for name, v in values.items()}
        shown = theme.metrics_text_delimiter.join(printable(f"{name}: {text}") for name, text in texts.items())
        if self.train_progress_bar_id is not None:
            self.progress.update(self.train_progress_bar_id, metrics=shown)
        self.refresh()

    def _close(self) -> None:
        if self._is_drawing:
            self.progress.stop()
