"""Who overrides which hook, found once for a run, and whose turn it is in a hook that is under way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torchere.callbacks import Callback
from torchere.hooks import overrides
from torchere.module import Module
from torchere.trainer.state import PREDICT, TEST, TRAIN, VALIDATE, Stage

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


class Listener(NamedTuple):
    """One override of a hook."""

    owner: Callback | Module
    call: Callable[..., Any]


class Hook(tuple[Listener, ...]):
    """All overrides of one hook, in order. It is false if there are none, which lets the step skip the call."""

    def __call__(self, *args: Any) -> Any:
        result = None
        for _, call in self:
            result = call(*args)
        return result


class TrackedHook(Hook):
    """Knows who is still to be called, so that a checkpoint which one listener saves can say so."""

    def __init__(self, listeners: Iterable[Listener]) -> None:
        self.listeners: dict[str, Listener] = {}
        """By a key under which another run can find the same listener."""
        seen: Counter[str] = Counter()
        for listener in self:
            name = listener.owner.state_key if isinstance(listener.owner, Callback) else "module"
            self.listeners[f"{name}#{seen[name]}" if seen[name] else name] = listener
            seen[name] += 1
        self.due: list[str] | None = None
        """The keys of those who are owed a call. None while the hook is neither scheduled nor under way."""
        self.is_resumed = False
        """Whether ``due`` comes from a checkpoint."""
        self.before_each: Callable[[], None] | None = None

    def schedule(self) -> None:
        """The event has happened, although other hooks come before this one."""
        self.due = [*self.listeners]

    def __call__(self, *args: Any) -> None:
        due = self.due = [*self.listeners] if self.due is None else self.due
        while due:
            if self.before_each:
                self.before_each()
            self.listeners[due.pop(0)].call(*args)
        self.due, self.is_resumed = None, False


class StageHooks:
    def __init__(self, find: Callable[[str], Hook], stage: Stage) -> None:
        self.start = find(f"on_{stage.hook}_start")
        self.epoch_start = TrackedHook(find(f"on_{stage.hook}_epoch_start"))
        self.batch_start = find(f"on_{stage.hook}_batch_start")
        self.batch_end = TrackedHook(find(f"on_{stage.hook}_batch_end"))
        self.epoch_end = TrackedHook(find(f"on_{stage.hook}_epoch_end"))
        self.end = TrackedHook(find(f"on_{stage.hook}_end"))


class Hooks:
    """Callbacks come first, in their order, and then the module."""

    def __init__(self, trainer: Trainer, module: Module) -> None:
        def method_of(owner: Any, name: str) -> Callable[..., Any]:
            return trainer.profiler.timed(f"{type(owner).__name__}.{name}", getattr(owner, name))

        def of_callbacks(name: str, callbacks: Iterable[Callback] = trainer.callbacks) -> Hook:
            users = (callback for callback in callbacks if overrides(callback, name, Callback))
            return Hook(Listener(user, partial(method_of(user, name), trainer, module)) for user in users)

        def find(name: str, callbacks: Iterable[Callback] = trainer.callbacks) -> Hook:
            own = [Listener(module, method_of(module, name))] if overrides(module, name, Module) else []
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
        self.round_end = TrackedHook(of_callbacks("on_train_round_end"))
        monitors = [callback for callback in trainer.callbacks if callback.monitors_metrics]
        others = [callback for callback in trainer.callbacks if not callback.monitors_metrics]
        self.of[TRAIN].epoch_end = TrackedHook(find("on_train_epoch_end", others))
        self.monitors_epoch_end = TrackedHook(of_callbacks("on_train_epoch_end", monitors))
        self.before_validation = find("on_validation_model_zero_grad")
        self.fit_end = find("on_fit_end")
        self.teardown = find("teardown")
        self.exception = of_callbacks("on_exception")
        self.save_checkpoint = find("on_save_checkpoint")
        self.callbacks_load_checkpoint = of_callbacks("on_load_checkpoint")

    @property
    def is_catching_up(self) -> bool:
        """Whether calls are being made that were still due in the checkpoint. The saved run may have made them too."""
        return any(hook.is_resumed for hook in self.in_checkpoints.values())

    @property
    def in_checkpoints(self) -> dict[str, TrackedHook]:
        """The hooks whose due listeners a checkpoint holds, by their names there."""
        training, validation = self.of[TRAIN], self.of[VALIDATE]
        return {
            "on_train_epoch_start": training.epoch_start,
            "on_train_batch_end": training.batch_end,
            "on_train_round_end": self.round_end,
            "on_validation_epoch_end": validation.epoch_end,
            "on_validation_end": validation.end,
            "on_train_epoch_end": training.epoch_end,
            "monitors": self.monitors_epoch_end,
        }
