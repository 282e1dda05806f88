"""Who overrides which hook, found once for a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from torchere.callbacks import Callback
from torchere.hooks import overrides
from torchere.module import Module
from torchere.trainer.state import PREDICT, TEST, TRAIN, VALIDATE, Stage

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Hook(tuple[Callable[..., Any], ...]):
    """All overrides of one hook, in order. It is false if there are none, which lets the step skip the call."""

    def __call__(self, *args: Any) -> Any:
        result = None
        for override in self:
            result = override(*args)
        return result


class StageHooks:
    def __init__(self, find: Callable[[str], Hook], stage: Stage) -> None:
        self.start = find(f"on_{stage.hook}_start")
        self.epoch_start = find(f"on_{stage.hook}_epoch_start")
        self.batch_start = find(f"on_{stage.hook}_batch_start")
        self.batch_end = find(f"on_{stage.hook}_batch_end")
        self.epoch_end = find(f"on_{stage.hook}_epoch_end")
        self.end = find(f"on_{stage.hook}_end")


class Hooks:
    """Callbacks come first, in their order, and then the module."""

    def __init__(self, trainer: Trainer, module: Module) -> None:
        def method_of(owner: Any, name: str) -> Callable[..., Any]:
            return trainer.profiler.timed(f"{type(owner).__name__}.{name}", getattr(owner, name))

        def of_callbacks(name: str, callbacks: Iterable[Callback] = trainer.callbacks) -> Hook:
            users = (callback for callback in callbacks if overrides(callback, name, Callback))
            return Hook(partial(method_of(callback, name), trainer, module) for callback in users)

        def find(name: str, callbacks: Iterable[Callback] = trainer.callbacks) -> Hook:
            own = [method_of(module, name)] if overrides(module, name, Module) else []
            return Hook((*of_callbacks(name, callbacks), *own))

        self.setup = find("setup")
        self.fit_start = find("on_fit_start")
        self.sanity_check_start = of_callbacks("on_sanity_check_start")
        self.sanity_check_end = of_callbacks("on_sanity_check_end")
        self.of = {stage: StageHooks(find, stage) for stage in (TRAIN, VALIDATE, TEST, PREDICT)}
        self.before_zero_grad = find("on_before_zero_grad")
        self.before_backward = find("on_before_backward")
        self.after_backward = find("on_after_backward")
        self.before_optimizer_step = find("on_before_optimizer_step")
        self.round_end = of_callbacks("on_train_round_end")
        monitors = [callback for callback in trainer.callbacks if callback.monitors_metrics]
        self.of[TRAIN].epoch_end = find("on_train_epoch_end", [c for c in trainer.callbacks if c not in monitors])
        self.monitors_epoch_end = of_callbacks("on_train_epoch_end", monitors)
        self.before_validation = find("on_validation_model_zero_grad")
        self.fit_end = find("on_fit_end")
        self.teardown = find("teardown")
        self.exception = of_callbacks("on_exception")
        self.save_checkpoint = find("on_save_checkpoint")
        self.callbacks_load_checkpoint = of_callbacks("on_load_checkpoint")
