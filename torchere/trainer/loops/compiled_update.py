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

from torch import Tensor
from torch.utils.data import DataLoader

from torchere.batches.step_output import loss_weight
from torchere.data.loaders import batch_size_of
from torchere.internals.dynamo import faithful_to_eager
from torchere.optimization.compiled.compiler import Compiler
from torchere.optimization.compiled.obstacles import NotOneGraph
from torchere.optimization.compiled.optimizer import has_started, parameters_of
from torchere.optimization.compiled.step import CompiledStep
from torchere.optimization.compiled.update import CompiledUpdate
from torchere.trainer.loops.automatic import AutomaticOptimization
from torchere.trainer.loops.compile_obstacles import Notices, Obstacles
from torchere.trainer.loops.compiling import compiled, log_notes, notes_of
from torchere.trainer.loops.manual import ManualOptimization
from torchere.trainer.loops.optimization import Optimization
from torchere.trainer.loops.steps import Steps
from torchere.trainer.loops.uneven import UnevenRound
from torchere.trainer.state import TRAIN

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_CLOSURE = "the optimizer runs the step again. Use one that needs no closure"


def choose(trainer: Trainer, steps: Steps, cleanup: ExitStack) -> tuple[Callable[..., Optimization], Steps]:
    """The kind of optimisation for this fit, and the steps to give it."""
    keywords = {name: value for name, value in (trainer.compile_options or {}).items() if name != "mode"}
    say = Notices(trainer.is_global_zero)
    compiler = Compiler(trainer.strategy.root_device, say, **keywords)
    cleanup.enter_context(faithful_to_eager())
    if steps.module.automatic_optimization:
        return partial(CompiledOptimization, compiler, say), replace(steps, compiler=None)
    say("training_step makes its own updates. Return the loss, and leave automatic_optimization on")
    return ManualOptimization, replace(steps, compiler=compiler.in_parts)


class CompiledOptimization(AutomaticOptimization):
    def __init__(self, compiler: Compiler, say: Notices, *parts: Any) -> None:
        self._compiler, self._say = compiler, say
        super().__init__(*parts)
        self._notes = notes_of(self.module)
        self.update.step = self._own_graph = CompiledStep(self.update.step, self.strategy.root_device, compiler, say)
        self._is_applied = False
        """Whether this round's graph has made the update."""
        self._has_changed_course = False

    def resolve_step(self) -> None:
        super().resolve_step()
        step, trainer = self.step, self.trainer
        self._eager_step = step
        self._step_in_parts = replace(step, call=compiled(step.call, self.module, self._compiler.in_parts))
        self._traced = step.call if step.end is None else partial(_then, step.call, step.end)
        self._obstacles = Obstacles(trainer, self.hooks)
        self._graphs = CompiledUpdate(trainer.accelerator, self._compiler, self._read_before_step)
        self._run_whole = trainer.profiler.timed(TRAIN.step, self._graphs.run_whole)
        self._run_batch = trainer.profiler.timed(TRAIN.step, self._graphs.run_batch)

    def rounding_depends_on_earlier_steps(self) -> bool:
        return self._has_changed_course or self._compiler.has_dynamic_shapes

    def run_batch(self, batch: Any, index: int, size: int | None, uneven: UnevenRound | None, is_final: bool) -> Any:
        if self.lists.holder.optimizers != self.optimizers:
            self.follow_optimizers()
        if not self.pending:
            self._accumulate = self._fixed_rounds or self.trainer.accumulate_grad_batches
        obstacles, parameters = self._obstacles, parameters_of(self.optimizer)
        needs_autograd = _CLOSURE if self._needs_closure else obstacles.before_backward(parameters)
        obstacle = needs_autograd or obstacles.after_backward(self.optimizer)
        is_whole = not obstacle and self._accumulate == 1
        is_first = not self.trainer.progress.updates or (is_whole and not has_started(self.optimizer))
        self._own_graph.is_enabled = not (is_whole or is_first)
        if is_first or uneven or self._is_short(index, size, is_final):
            self.step = self._eager_step
            return super().run_batch(batch, index, size, uneven, is_final)
        if needs_autograd:
            self.step = self._eager_step if obstacles.keeps_step_eager else self._step_in_parts
            output = super().run_batch(batch, index, size, uneven, is_final)
        else:
            self._index, args, samples = index, (batch, index)[: self.arity], 1 if size is None else size
            try:
                output = (self._update if is_whole else self._differentiate)(args, parameters, samples, is_final)
            except NotOneGraph as found:
                self._has_changed_course |= self._graphs.has_run
                obstacles.add(found)
                return self.run_batch(batch, index, size, uneven, is_final)
        if obstacle and not (self.has_other_ranks and obstacle is obstacles.in_plugins):  # Ranks end any graph.
            self._say(obstacle)
        return output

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


def _then(step: Callable[..., Any], end: Callable[[Any], Any], *args: Any) -> Any:
    return end(step(*args))
