"""An optimizer as users' code sees it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.optim import Optimizer

from torchere.internals.compiler import never_compiled


class ManagedOptimizer:
    """``step`` and ``zero_grad`` go through the plugins, and all else straight to the optimizer."""

    def __init__(
        self,
        optimizer: Optimizer,
        step: Callable[..., Any] | None = None,
        zero_grad: Callable[..., None] | None = None,
        toggled: Callable[[Optimizer], AbstractContextManager[None]] = nullcontext,  # type: ignore[assignment]
    ) -> None:
        step, zero_grad = step or type(optimizer).step, zero_grad or type(optimizer).zero_grad
        vars(self).update(optimizer=optimizer, _step=step, _zero_grad=zero_grad, _toggled=toggled)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        return self._step(self.optimizer, closure, **kwargs)

    @never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._zero_grad(self.optimizer, *args, **kwargs)

    def toggle_model(self, sync_grad: bool = True) -> AbstractContextManager[None]:
        """The module's ``toggled_optimizer``. Ranks average every backward pass, whatever ``sync_grad`` says."""
        toggled: AbstractContextManager[None] = self._toggled(self.optimizer)
        return toggled

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that ``isinstance`` holds, and a scheduler can be built on it."""
        return type(self.optimizer)

    def __repr__(self) -> str:
        return repr(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "step":  # A scheduler wraps step() to see that it was called, and would bypass ours.
            setattr(self.optimizer, name, value)


def unwrapped(optimizer: Any) -> Optimizer:
    plain: Optimizer = optimizer.optimizer if type(optimizer) is ManagedOptimizer else optimizer
    return plain
