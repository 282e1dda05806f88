"""An optimizer's step as a graph of its own, for an update that is not one graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from torchere.internals.optimizers import mark_as_stepped
from torchere.optimization.compiled import graphs, obstacles
from torchere.optimization.compiled.compiler import Compiler, OneGraph
from torchere.optimization.compiled.optimizer import OptimizerReader, lacks_state, parameters_of


class CompiledStep:
    """Takes the place of ``Update.step``, which is ``through_plugins``. ``say`` is told why a step stays eager.

    The plugins decide as ever whether and how to step. For that moment, they find the graph as ``optimizer.step``.
    """

    def __init__(
        self, through_plugins: Callable[..., Any], device: torch.device, compiler: Compiler, say: Callable[[str], None]
    ) -> None:
        self._through_plugins, self._device, self._say = through_plugins, device, say
        self._reader = OptimizerReader(device)
        self._graph = OneGraph(compiler, graphs.optimizer_step)
        self._failure: str | None = None
        self.is_enabled = False

    def __call__(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        if not self.is_enabled or closure or kwargs or not self._is_worth_tracing(optimizer):
            return self._through_plugins(optimizer, closure, **kwargs)
        attributes = vars(optimizer)
        assigned = attributes.get("step")  # A scheduler puts its wrapper there.
        attributes["step"] = partial(self._step, optimizer, optimizer.step)
        try:
            return self._through_plugins(optimizer, None)
        finally:
            del attributes["step"]
            attributes.update({"step": assigned} if assigned else {})

    def _is_worth_tracing(self, optimizer: Optimizer) -> bool:
        if obstacle := self._failure or obstacles.in_optimizer(optimizer):
            self._say(obstacle)
            return False
        return not all(group.get("fused") for group in optimizer.param_groups)  # That is one kernel already.

    def _step(self, optimizer: Optimizer, eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parameters = parameters_of(optimizer)
        gradients = [parameter.grad for parameter in parameters]
        self._failure = obstacles.in_tensors([*parameters, *gradients], self._device)
        if not (self._failure or args or kwargs):
            kind, groups, _ = read = self._reader.read(optimizer)
            try:
                if not lacks_state(kind, groups, gradients):
                    self._graph(read, gradients)
                    return mark_as_stepped(optimizer)
            except obstacles.NotOneGraph as obstacle:
                self._failure = str(obstacle)
        return eager(*args, **kwargs)
