"""Logging learning rates."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.callbacks.base import Callback
from torchere.errors import ConfigurationError
from torchere.loggers.writing import write_metrics
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class LearningRateMonitor(Callback):
    """Logs each parameter group's rate, as ``lr-Adam`` or ``lr-Adam/pg2``, or under the scheduler's or group's name.

    ``logging_interval`` is ``"step"`` (those that write a log), ``"epoch"``, or None for each scheduler's own.
    """

    logging_interval: str | None = checked(check.choice, allowed=("step", "epoch", None))
    log_momentum: bool = checked(check.flag)
    log_weight_decay: bool = checked(check.flag)

    def __init__(
        self, logging_interval: str | None = None, log_momentum: bool = False, log_weight_decay: bool = False
    ) -> None:
        self.logging_interval = logging_interval
        self.log_momentum = log_momentum
        self.log_weight_decay = log_weight_decay
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.lrs: dict[str, list[float]] = defaultdict(list)
        self.last_momentum_values: dict[str, float | None] = {}
        self.last_weight_decay_values: dict[str, float | None] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not trainer.loggers and not trainer.fast_dev_run:
            raise ConfigurationError("LearningRateMonitor has no logger to write to. Drop it, or drop logger=False.")
        groups = {name: group for name, group, _ in _groups(trainer)}
        for name in groups:
            self._history(name)
            self.last_momentum_values.setdefault(f"{name}-momentum", None)
            self.last_weight_decay_values.setdefault(f"{name}-weight_decay", None)
        lacking = [name for name, group in groups.items() if not group.keys() & {"momentum", "betas"}]
        if self.log_momentum and lacking and trainer.is_global_zero:
            message = f"The optimizer of {lacking[0]} has no momentum, so log_momentum=True logs 0 for it."
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _history(self, name: str) -> list[float]:
        """A lone group is renamed when a second one is added, and takes its rates along."""
        alone = name.removesuffix("/pg1")
        if name not in self.lrs and alone in self.lrs:
            self.lrs[name] = self.lrs.pop(alone)
        return self.lrs.setdefault(name, [])

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._log(trainer, "epoch")

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        every = trainer.log_every_n_steps
        if every and (trainer.progress.updates + 1) % every == 0 and not trainer.updates.pending:
            self._log(trainer, "step")

    def _log(self, trainer: Trainer, moment: str) -> None:
        values: dict[str, float] = {}
        for name, group, interval in _groups(trainer):
            if (self.logging_interval or interval or moment) == moment:
                values |= self._settings(group, name)
        trainer.metrics.for_callbacks.update(values)
        if values and trainer.is_global_zero:
            write_metrics(trainer.loggers, values, trainer.progress.updates)

    def _settings(self, group: dict[str, Any], name: str) -> dict[str, float]:
        values = {name: float(group["lr"])}
        self._history(name).append(values[name])
        if self.log_momentum:
            momentum = float(group["betas"][0] if "betas" in group else group.get("momentum", 0))
            values[f"{name}-momentum"] = self.last_momentum_values[f"{name}-momentum"] = momentum
        if self.log_weight_decay:
            decay = float(group.get("weight_decay", 0))
            values[f"{name}-weight_decay"] = self.last_weight_decay_values[f"{name}-weight_decay"] = decay
        return values


def _groups(trainer: Trainer) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    """Each parameter group, with its name in the logs and its scheduler's interval."""
    for name, optimizer, interval in _optimizers(trainer):
        for label, group in _labelled(optimizer.param_groups):
            if group.get("lr") is not None:  # Some optimizers find their own.
                yield f"{name}/{label}" if label else name, group, interval


def _labelled(groups: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    names = Counter(group.get("name") for group in groups)
    for number, group in enumerate(groups, 1):
        name = group.get("name")
        numbered = f"{name}-pg{number}" if name else f"pg{number}"
        yield (name or "") if len(groups) == 1 or (name and names[name] == 1) else numbered, group


def _optimizers(trainer: Trainer) -> Iterator[tuple[str, Any, str | None]]:
    """Each scheduler's optimizer and then the others, with its name and its scheduler's interval."""
    # A scheduler may hold an optimizer that has since been replaced, or one that the Trainer's wraps.
    scheduled = [(c.name, c.scheduler.optimizer, c.interval) for c in trainer.lr_scheduler_configs]
    found = [entry for entry in scheduled if any(_share_groups(entry[1], o) for o in trainer.optimizers)]
    others = [(None, o, None) for o in trainer.optimizers if not any(_share_groups(o, s) for _, s, _ in found)]
    seen: Counter[str] = Counter()
    for name, optimizer, interval in (*found, *others):
        kind = type(getattr(optimizer, "optim", optimizer)).__name__  # A sharded one holds the user's.
        yield name or f"lr-{kind}" + (f"-{seen[kind]}" if seen[kind] else ""), optimizer, interval
        seen[kind] += name is None


def _share_groups(first: Any, second: Any) -> bool:
    return first is second or any(one is other for one in first.param_groups[:1] for other in second.param_groups)
