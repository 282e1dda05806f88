"""Automatic optimisation under ``compile="update"``: choosing, for each batch, the largest graph that is right.

1. The whole update is one graph.
2. A batch's step and backward are one graph. Hooks, accumulation and clipping follow eagerly.
3. The step runs under ordinary ``torch.compile``, and autograd runs backward, as ddp needs.

After 2 and 3, the optimizer's step is a graph of its own. The first update and a short batch run eagerly, because
compiling for one use would never pay.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchere.batches.step_output import loss_weight
from torchere.data.loaders import batch_size_of
from torchere.errors import warn
from torchere.internals.dynamo import numpy_keeps_its_generator
from torchere.internals.tensors import any_has_gradient_hooks
from torchere.optimization.compiled import obstacles
from torchere.optimization.compiled.compiler import Compiler, NotOneGraph, StepChangesUpdate
from torchere.optimization.compiled.optimizer import has_started
from torchere.optimization.compiled.update import CompiledUpdate, parameters_of
from torchere.trainer.loops.automatic import AutomaticOptimization
from torchere.trainer.loops.compiling import compiled, log_notes, notes_of
from torchere.trainer.loops.manual import ManualOptimization
from torchere.trainer.loops.optimization import Optimization
from torchere.trainer.loops.steps import Steps
from torchere.trainer.loops.uneven import UnevenRound
from torchere.trainer.state import TRAIN

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer


def choose(trainer: Trainer, steps: Steps, cleanup: ExitStack) -> tuple[Callable[..., Optimization], Steps]:
    """The kind of optimisation for this fit, and the steps to give it."""
    keywords = {name: value for name, value in (trainer.compile_options or {}).items() if name != "mode"}
    compiler = Compiler(trainer.strategy.root_device, **keywords)
    cleanup.enter_context(numpy_keeps_its_generator())
    if steps.module.automatic_optimization:
        return partial(CompiledOptimization, compiler), replace(steps, compiler=None)
    if trainer.is_global_zero:
        _warn_of("training_step makes its own updates. Return the loss, and leave automatic_optimization on")
    return ManualOptimization, replace(steps, compiler=compiler.in_parts)


class CompiledOptimization(AutomaticOptimization):
    def __init__(self, compiler: Compiler, *parts: Any) -> None:
        self._compiler = compiler
        super().__init__(*parts)
        self._notes = notes_of(self.module)
        self._eager_optimizer_step, self.update.step = self.update.step, self._step_optimizer
        self._said: set[str] = set()
        self._is_applied = False
        """Whether this round's graph has made the update."""
        self._compiles_optimizer = False
        # What is in the way for the rest of the run:
        self._against_backward = self._in_module_or_plugins()
        self._against_whole: str | None = None
        self._against_optimizer: str | None = None

    def resolve_step(self) -> None:
        super().resolve_step()
        step, trainer = self.step, self.trainer
        self._eager_step = step
        self._step_in_parts = replace(step, call=compiled(step.call, self.module, self._compiler.in_parts))
        self._traced = step.call if step.end is None else partial(_then, step.call, step.end)
        self._graphs = CompiledUpdate(trainer.accelerator, self._compiler, self._read_before_step)
        self._run_whole = trainer.profiler.timed(TRAIN.step, self._graphs.run_whole)
        self._run_batch = trainer.profiler.timed(TRAIN.step, self._graphs.run_batch)

    def run_batch(self, batch: Any, index: int, size: int | None, uneven: UnevenRound | None, is_final: bool) -> Any:
        if self.lists.holder.optimizers != self.optimizers:
            self.follow_optimizers()
        if not self.pending:
            self._accumulate = self.trainer.accumulate_grad_batches
        parameters = parameters_of(self.optimizer)
        against_backward = self._against_backward or self._before_backward(parameters)
        against_whole = against_backward or self._against_whole or self._after_backward()
        self._compiles_optimizer = bool(against_whole) or self._accumulate > 1
        is_first = not self.trainer.progress.updates or not (self._compiles_optimizer or has_started(self.optimizer))
        if is_first or uneven or self._is_short(index, size, is_final):
            self.step = self._eager_step
            return super().run_batch(batch, index, size, uneven, is_final)
        if against_backward:
            self.step = self._step_in_parts
            output = super().run_batch(batch, index, size, uneven, is_final)
        else:
            self._index = index
            try:
                run = self._differentiate if self._compiles_optimizer else self._update
                output = run((batch, index)[: self.arity], parameters, 1 if size is None else size, is_final)
            except NotOneGraph as obstacle:
                self._avoid(obstacle)
                return self.run_batch(batch, index, size, uneven, is_final)
        if against_whole and not (self.has_other_ranks and against_whole is self._against_backward):
            self._say(against_whole)
        return output

    def _avoid(self, obstacle: NotOneGraph) -> None:
        if isinstance(obstacle, StepChangesUpdate):
            self._against_whole = str(obstacle)
        else:
            self._against_backward = str(obstacle)

    def _is_short(self, index: int, size: int | None, is_final: bool) -> bool:
        """It depends on nothing that earlier steps saw, so a resumed run compiles the same batches."""
        loader = self.trainer.run.loaders.train.loader
        full = batch_size_of(loader) if isinstance(loader, DataLoader) else None
        return index > 0 and (size < full if size is not None and full else is_final)

    # The whole update as one graph

    def _update(self, args: tuple[Any, ...], parameters: list[Tensor], samples: int, is_final: bool) -> Any:
        trainer, optimizer = self.trainer, self.optimizer
        clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        with self._eager_step.context():
            output, loss, result = self._run_whole(self._traced, optimizer, *clipping, *args)
        self._is_applied = True
        if loss is not None and (output is loss or loss_weight(output, samples)):
            self.has_had_a_loss, trainer.metrics.latest_loss = True, loss
            self._stepped = self._graphs.finish_whole(optimizer, parameters, result)
        else:
            self._zero_grad(optimizer)
        log_notes(self._notes, trainer.metrics)
        return output

    def _apply_gradients(self) -> None:
        if not self._is_applied:
            super()._apply_gradients()
        self._is_applied = False

    def _read_before_step(self) -> Iterator[object]:
        optimizer, holder = self.optimizer, self.lists.holder
        yield from (self.trainer, holder, holder.optimizers, optimizer, optimizer.param_groups, optimizer.state)
        yield from optimizer.state.values()
        for group in optimizer.param_groups:
            yield from (group, group["params"], group.get("betas"))

    # Step and backward as one graph

    def _differentiate(self, args: tuple[Any, ...], parameters: list[Tensor], samples: int, is_final: bool) -> Any:
        with self._eager_step.context():
            output, loss, add = self._run_batch(self._traced, parameters, self._accumulate, *args)
        log_notes(self._notes, self.trainer.metrics)
        self.follow_optimizers()
        weight = 0 if loss is None else loss_weight(output, samples)
        if not self.pending:
            self._begin_update()
            self.update.weights.begin(self._accumulate)
        if weight:
            self.trainer.metrics.latest_loss = loss
        ends_update = is_final or self.pending + 1 >= self._accumulate
        self.update.add_gradients(self.optimizer, add, weight, ends_update)
        self.pending = 0 if ends_update else self.pending + 1
        return output

    # The optimizer's step as a graph of its own

    def _step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        """The plugins decide as ever whether and how it steps. They find the graph in place of its ``step``."""
        if not self._compiles_optimizer or closure or kwargs or not self._can_trace(optimizer):
            return self._eager_optimizer_step(optimizer, closure, **kwargs)
        attributes = vars(optimizer)
        assigned = attributes.get("step")  # A scheduler puts its wrapper there.
        attributes["step"] = partial(self._step_in_graph, optimizer, optimizer.step)
        try:
            return self._eager_optimizer_step(optimizer, None)
        finally:
            attributes.update(step=assigned) if assigned else attributes.pop("step")

    def _can_trace(self, optimizer: Optimizer) -> bool:
        if obstacle := self._against_optimizer or obstacles.in_optimizer(optimizer):
            self._say(obstacle)
            return False
        is_fused = all(group.get("fused") for group in optimizer.param_groups)  # It is one kernel already.
        return bool(self.trainer.progress.updates) and not is_fused

    def _step_in_graph(self, optimizer: Optimizer, eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return eager(*args, **kwargs)
        try:
            return self._graphs.step(optimizer, eager)
        except NotOneGraph as obstacle:
            self._against_optimizer = str(obstacle)
            return eager()

    # What is in the way

    def _in_module_or_plugins(self) -> str | None:
        if self.differentiate is not Tensor.backward:
            return f"{type(self.module).__name__} has its own backward. Remove that method"
        if self._has_own_step:
            return f"{type(self.module).__name__} has its own optimizer_step. Use a scheduler or a hook instead"
        return obstacles.in_plugins(self.trainer.accelerator)

    def _before_backward(self, parameters: list[Tensor]) -> str | None:
        """What needs autograd to run backward."""
        if hook := self.hooks.before_zero_grad or self.hooks.before_backward:
            name = "on_before_zero_grad" if hook is self.hooks.before_zero_grad else "on_before_backward"
            return f"{type(hook[0].owner).__name__}.{name} runs before backward. Use on_train_batch_end instead"
        if any_has_gradient_hooks(parameters):
            return "a parameter has a hook for its gradient. Use on_before_optimizer_step instead"
        if self._needs_closure:
            return f"{type(self.optimizer).__name__} runs the step again. Use an optimizer that needs no closure"
        if torch.is_anomaly_enabled():
            return "anomalies are being detected. Leave detect_anomaly out"
        return None

    def _after_backward(self) -> str | None:
        """What needs to run between backward and the end of the update."""
        if hook := self.hooks.after_backward or self.hooks.before_optimizer_step:
            name = "on_after_backward" if hook is self.hooks.after_backward else "on_before_optimizer_step"
            return (
                f"{type(hook[0].owner).__name__}.{name} runs between backward and the optimizer's step. Use "
                "on_train_batch_end instead, which sees the gradients too"
            )
        if self._has_own_clipping or self._zero_grad is not self.update.zero_grad:
            name = "configure_gradient_clipping" if self._has_own_clipping else "optimizer_zero_grad"
            return f"{type(self.module).__name__} has its own {name}. Leave that to the Trainer"
        return obstacles.in_optimizer(self.optimizer)

    def _say(self, obstacle: str) -> None:
        if obstacle not in self._said:
            self._said.add(obstacle)
            if self.trainer.is_global_zero:
                _warn_of(obstacle)


def _warn_of(obstacle: str) -> None:
    warn(f'compile="update" compiles the update in parts, which is slower than one graph, because {obstacle}.')


def _then(step: Callable[..., Any], end: Callable[[Any], Any], *args: Any) -> Any:
    return end(step(*args))
