"""An optimizer as users' code sees it."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from torchere.internals.compiler import never_compiled


class ManagedOptimizer:
    """``step`` and ``zero_grad`` go through the plugins, and all else straight to the optimizer."""

    def __init__(self, optimizer: Optimizer, step: Callable[..., Any], zero_grad: Callable[..., None]) -> None:
        vars(self).update(optimizer=optimizer, _step=step, _zero_grad=zero_grad)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        return self._step(self.optimizer, closure, **kwargs)

    @never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._zero_grad(self.optimizer, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that ``isinstance`` holds, and a scheduler can be built on it."""
        return type(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "step":  # A scheduler wraps step() to see that it was called, and would bypass ours.
            setattr(self.optimizer, name, value)


def unwrapped(optimizer: Any) -> Optimizer:
    plain: Optimizer = optimizer.optimizer if type(optimizer) is ManagedOptimizer else optimizer
    return plain
