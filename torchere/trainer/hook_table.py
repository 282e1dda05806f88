"""Who overrides which hook, and whose turn it is in a hook that is under way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torchere.callbacks import Callback
from torchere.callbacks.foreign import has_hook, monitors_metrics
from torchere.hooks import overrides
from torchere.module import Module
from torchere.trainer.state import PREDICT, TEST, TRAIN, VALIDATE, Stage

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

Owner = Callback | Module
H = TypeVar("H", bound="Hook")


class Listener(NamedTuple):
    """One override of a hook."""

    owner: Owner
    call: Callable[..., Any]


class Hook(list[Listener]):
    """All overrides of one hook, in order. It is false if there are none, which lets the step skip the call."""

    def __call__(self, *args: Any) -> Any:
        result, at_first = None, self[:]
        for _, call in at_first:
            result = call(*args)
        if self != at_first:  # A listener has added a callback, which is in time for this event.
            for _, call in _newcomers(self, at_first):
                call(*args)
        return result

    def replace(self, listeners: list[Listener]) -> None:
        self[:] = listeners


class TrackedHook(Hook):
    """Knows who is still to be called, so that a checkpoint which one listener saves can say so."""

    def __init__(self) -> None:
        self.listeners: dict[str, Listener] = {}
        """By a key under which another run can find the same listener."""
        self.due: list[str] | None = None
        """The keys of those who are owed a call. None while the hook is neither scheduled nor under way."""
        self.is_resumed = False
        """Whether ``due`` comes from a checkpoint."""
        self.before_each: Callable[[], None] | None = None

    def replace(self, listeners: list[Listener]) -> None:
        called = [listener for key, listener in self.listeners.items() if key not in (self.due or ())]
        super().replace(listeners)
        self.listeners = {}
        seen: Counter[str] = Counter()
        for listener in listeners:
            name = "module" if isinstance(listener.owner, Module) else listener.owner.state_key
            self.listeners[f"{name}#{seen[name]}" if seen[name] else name] = listener
            seen[name] += 1
        if self.due is not None:
            owed = _newcomers(listeners, called)
            self.due[:] = [key for key, listener in self.listeners.items() if listener in owed]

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


def _newcomers(listeners: Iterable[Listener], earlier: Iterable[Listener]) -> list[Listener]:
    known = {id(owner) for owner, _ in earlier}
    return [listener for listener in listeners if id(listener.owner) not in known]


class StageHooks:
    def __init__(self, add: Callable[..., Any], stage: Stage, owners_at_epoch_end: Callable[[], list[Owner]]) -> None:
        self.start: Hook = add(Hook(), f"on_{stage.hook}_start")
        self.epoch_start: TrackedHook = add(TrackedHook(), f"on_{stage.hook}_epoch_start")
        self.batch_start: Hook = add(Hook(), f"on_{stage.hook}_batch_start")
        self.batch_end: TrackedHook = add(TrackedHook(), f"on_{stage.hook}_batch_end")
        self.epoch_end: TrackedHook = add(TrackedHook(), f"on_{stage.hook}_epoch_end", owners_at_epoch_end)
        self.end: TrackedHook = add(TrackedHook(), f"on_{stage.hook}_end")


class Hooks:
    """Callbacks come first, in their order, and then the module.

    The loops keep the ``Hook`` objects. ``refresh`` changes who is in them.
    """

    def __init__(self, trainer: Trainer, module: Module) -> None:
        self._trainer, self._module = trainer, module
        self._all: list[tuple[Hook, str, Callable[[], list[Owner]]]] = []
        add, callbacks = self._add, self._callbacks
        self.setup = add(Hook(), "setup")
        self.fit_start = add(Hook(), "on_fit_start")
        self.sanity_check_start = add(Hook(), "on_sanity_check_start", callbacks)
        self.sanity_check_end = add(Hook(), "on_sanity_check_end", callbacks)
        self.of = {stage: StageHooks(add, stage, self._everyone) for stage in (VALIDATE, TEST, PREDICT)}
        self.of[TRAIN] = StageHooks(add, TRAIN, self._all_but_monitors)
        self.before_zero_grad = add(Hook(), "on_before_zero_grad")
        self.before_backward = add(Hook(), "on_before_backward")
        self.after_backward = add(Hook(), "on_after_backward")
        self.before_optimizer_step = add(Hook(), "on_before_optimizer_step")
        self.round_end = add(TrackedHook(), "on_train_round_end", callbacks)
        self.monitors_epoch_end = add(TrackedHook(), "on_train_epoch_end", self._monitors)
        self.before_validation = add(Hook(), "on_validation_model_zero_grad")
        self.fit_end = add(Hook(), "on_fit_end")
        self.teardown = add(Hook(), "teardown")
        self.exception = add(Hook(), "on_exception", callbacks)
        self.save_checkpoint = add(Hook(), "on_save_checkpoint")
        self.callbacks_load_checkpoint = add(Hook(), "on_load_checkpoint", callbacks)
        self._names = {name for _, name, _ in self._all}
        self.refresh()

    def _add(self, hook: H, name: str, owners: Callable[[], list[Owner]] | None = None) -> H:
        self._all.append((hook, name, owners or self._everyone))
        return hook

    def _callbacks(self) -> list[Owner]:
        return [*self._trainer.callbacks]

    def _everyone(self) -> list[Owner]:
        return [*self._trainer.callbacks, self._module]

    def _monitors(self) -> list[Owner]:
        return [callback for callback in self._trainer.callbacks if monitors_metrics(callback)]

    def _all_but_monitors(self) -> list[Owner]:
        return [*(callback for callback in self._trainer.callbacks if not monitors_metrics(callback)), self._module]

    def refresh(self) -> None:
        """Look the overrides up again."""
        self._assigned = self._methods_assigned_to_objects()
        for hook, name, owners in self._all:
            hook.replace([listener for owner in owners() if (listener := self._listener(owner, name))])

    def follow_assigned_methods(self) -> None:
        """Notice an assignment such as ``module.on_train_batch_end = function``."""
        if self._methods_assigned_to_objects() != self._assigned:
            self.refresh()

    def _methods_assigned_to_objects(self) -> list[dict[str, Any]]:
        return [{name: own[name] for name in own.keys() & self._names} for own in map(vars, self._everyone())]

    def _listener(self, owner: Owner, name: str) -> Listener | None:
        trainer, is_module = self._trainer, owner is self._module
        if not (overrides(owner, name, Module) if is_module else has_hook(owner, name)):
            return None
        method = trainer.profiler.timed(f"{type(owner).__name__}.{name}", getattr(owner, name))
        return Listener(owner, method if is_module else partial(method, trainer, self._module))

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
