"""Automatic optimisation: ``training_step`` returns a loss, and the Trainer does the rest."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from torchere.batches.step_output import loss_weight, training_loss
from torchere.data.distributed_loader import NO_BATCH
from torchere.errors import ConfigurationError
from torchere.hooks import overrides
from torchere.module import Module
from torchere.optimization.closures import check_closure, explain_missing_closure, needs_closure
from torchere.optimization.optimizers import SchedulerConfig
from torchere.optimization.tensor_watch import TensorWatch
from torchere.strategies import TrainingTypePlugin
from torchere.trainer.loops.optimization import Optimization
from torchere.trainer.loops.uneven import UnevenRound, dummy_hook, dummy_step

_INTERVAL = attrgetter("interval")


class AutomaticOptimization(Optimization):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        trainer = self.trainer
        has_own_zero_grad = overrides(self.module, "optimizer_zero_grad", Module)
        self._zero_grad = self._call_users_zero_grad if has_own_zero_grad else self.update.zero_grad
        self._has_own_clipping = overrides(self.module, "configure_gradient_clipping", Module)
        self._has_own_step = overrides(self.module, "optimizer_step", Module)
        self._all_must_step = self.strategy.needs_every_rank_to_step
        self._keeps_loss = self._has_own_step or trainer.progress_bar_callback is not None
        self._index = 0
        self._accumulate = 1
        """The rounds of this update."""
        batches = self.guard.batches_per_update = trainer.batches_per_update
        self._fixed_rounds = batches and trainer.rounds_per_update
        self._fixed_batches_per_rank = batches and batches / self.strategy.data_parallel_size
        self._stepped: bool | Tensor = False
        # Only where a closure may run them again: this update's batches, and the sum of weight * loss over them.
        self._batches: list[tuple[Any, int, int | None]] = []
        self._weighted_loss = 0.0

    def use(self, optimizers: list[Optimizer], configs: list[SchedulerConfig]) -> None:
        super().use(optimizers, configs)
        (self.optimizer,) = optimizers
        self._needs_closure = needs_closure(self.optimizer)

    def run_batch(self, batch: Any, index: int, size: int | None, uneven: UnevenRound | None, is_final: bool) -> Any:
        self._index = index
        if self.lists.holder.optimizers != self.optimizers:
            self.follow_optimizers()
        if not self.pending:
            self._accumulate = self._fixed_rounds or self.trainer.accumulate_grad_batches
        dummy = uneven.batch if uneven and self._all_must_step else NO_BATCH  # All ranks take part in sending it.
        output = loss = None
        if batch is not NO_BATCH:
            args = (batch, index)[: self.arity]
            output = self.guard.call(self.run_step, self.step, args) if uneven else self.run_step(self.step, args)
            if self.trainer.metrics.from_replicas:
                self.trainer.metrics.join_replicas()
            loss = training_loss(output)
            if self.lists.holder.optimizers != self.optimizers:  # The step itself has replaced it.
                self.follow_optimizers()
        samples = 1 if size is None else size
        weight = 0 if loss is None else samples if output is loss else loss_weight(output, samples)
        if self.has_other_ranks and loss is not None and loss.is_leaf and not isinstance(loss, Parameter):
            loss = None  # A constant, such as a zero for a batch without labels. It has no gradients to send.
        if (not weight or loss is None) and self._all_must_step:
            loss = self._loss_for_other_ranks(batch, loss, dummy)
        self._backward(loss, weight, is_final)
        if self._needs_closure or self._has_own_step:
            self._batches.append((batch, index, size))
        if not weight and not self.pending and (uneven or batch is not NO_BATCH):
            self._after_others_backward()
        return output

    def _backward(self, loss: Tensor | None, weight: float, is_final: bool) -> None:
        trainer, update, is_first = self.trainer, self.update, not self.pending
        if is_first:
            self._begin_update()
        if loss is not None and weight:
            if self._keeps_loss:
                trainer.metrics.latest_loss = loss.detach()
            if self._needs_closure:
                self._weighted_loss += (1 if update.weights.equal else weight) * loss.item()
            if self._accumulate == 1 and not self.has_other_ranks:
                update.add_whole(loss, weight)
                return
        if is_first:
            update.weights.begin(self._fixed_batches_per_rank or self._accumulate)
        ends_update = is_final or self.pending + 1 >= self._accumulate
        votes = self.stopping.requests() if self.has_other_ranks else ()
        update.add(self.optimizer, loss, weight, ends_update, votes)
        self.pending, self.rounds_in_step = (0, self.pending) if ends_update else (self.pending + 1, 0)
        if self.is_compiled and is_first and not ends_update:
            self.copy_gradients_out_of_graph()

    def _begin_update(self) -> None:
        if self.hooks.before_zero_grad:
            self.hooks.before_zero_grad(self.optimizer)
        self._zero_grad(self.optimizer)
        self._batches, self._weighted_loss = [], 0.0
        self.update.weights.kept_reference = self.trainer.progress.unit_weight

    def finish_update(self) -> None:
        progress = self.trainer.progress
        self.stop_requests = self.update.votes
        self._apply_gradients()
        self._batches, self.rounds_in_step = [], 0
        progress.updates += 1
        progress.global_step += 1
        if self.lists.holder.lr_scheduler_configs != self.configs:
            self.follow_optimizers()
        # Reading _stepped may wait for the device, so it is read only where a scheduler depends on it.
        if self.configs and "step" in map(_INTERVAL, self.configs):
            if self._stepped:
                progress.stepped_in_epoch = True
                self.schedulers.step("step", progress.global_step)
        elif not progress.stepped_in_epoch:
            progress.stepped_in_epoch = not self.configs or bool(self._stepped)
        self._stepped = False

    def _apply_gradients(self) -> None:
        update = self.update
        if not update.weights.total:
            return
        self.has_had_a_loss = True
        update.finish_gradients(self.optimizer)
        if self._has_own_clipping or self.trainer.gradient_clip_val:
            self._clip()
        if self._has_own_step:
            self._call_users_step()
        elif self._needs_closure:
            self._stepped = update.step(self.optimizer, self._closure())
        else:
            try:
                self._stepped = update.step(self.optimizer, None)
            except Exception as error:
                explain_missing_closure(error, self.optimizer)
                raise
        if self.precision.scales_loss:
            update.end()
        self.trainer.progress.unit_weight = update.weights.kept_reference

    def _clip(self) -> None:
        limit, algorithm = self.trainer.gradient_clip_val, self.trainer.gradient_clip_algorithm
        if self._has_own_clipping:
            self.module.configure_gradient_clipping(self.optimizer, limit, algorithm)
        elif limit:
            self.update.clip(self.optimizer, limit, algorithm or "norm")

    def flush(self) -> None:
        self._backward(None, 0, is_final=True)
        self.finish_update()

    # A rank with nothing to add

    def _loss_for_other_ranks(self, batch: Any, loss: Tensor | None, dummy: Any) -> Tensor | None:
        """A loss of weight 0, for a training type whose other ranks cannot get through backward without this one."""
        if batch is NO_BATCH and dummy is NO_BATCH:
            return None
        if batch is NO_BATCH:
            with dummy_step(self.trainer, dummy):
                loss = training_loss(self.guard.call(self.run_step, self.step, (dummy, self._index)[: self.arity]))
        if loss is None or not (batch is NO_BATCH or loss.isfinite()):
            raise ConfigurationError(
                f"Under strategy={self.strategy.strategy_name!r} a rank cannot skip a batch, because the others need "
                'its share of the model. Run the model, and return a finite "loss" with "loss_weight": 0.'
            )
        return loss

    def _after_others_backward(self) -> None:
        """This rank has received the others' gradients, and its hooks must treat them as theirs do."""
        if self.hooks.after_backward and self.has_other_ranks and self.update.weights.total:
            with dummy_hook(self.trainer, None):
                self.hooks.after_backward()

    # A module or an optimizer that does part of the update itself

    def _call_users_zero_grad(self, optimizer: Optimizer) -> None:
        given: Any = self.managed[0] if overrides(self.strategy, "zero_grad", TrainingTypePlugin) else optimizer
        self.module.optimizer_zero_grad(self.trainer.current_epoch, self._index, given)

    def step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> None:
        self._stepped |= self.update.step(optimizer, closure, **kwargs)

    def _call_users_step(self) -> None:
        watch = TensorWatch(self.optimizer)
        self.module.optimizer_step(self.trainer.current_epoch, self._index, self.managed[0], self._closure())
        if self._stepped is False and watch.weights_have_changed:  # By a method other than step, as SAM has.
            self._stepped = True

    def _closure(self) -> Callable[[], Tensor | None]:
        """Runs forward and backward again, unless the first call can use the pass that has just been made."""
        unused_pass: TensorWatch | None = TensorWatch(self.optimizer)

        def closure() -> Tensor | None:
            nonlocal unused_pass
            watch, unused_pass = unused_pass, None
            if watch is None or (watch.weights_have_changed and (self._needs_closure or watch.gradients_have_changed)):
                self._evaluate_again()
            if not self._needs_closure:
                return self.trainer.metrics.latest_loss
            # A line search must see one loss, or the ranks would take different steps.
            loss = self.update.weights.mean_of(self._weighted_loss)
            return torch.tensor(loss, dtype=torch.promote_types(self.module.dtype, torch.float32))

        return closure

    def _evaluate_again(self) -> None:
        check_closure(self.trainer.accelerator, self.optimizer)
        batches = self._batches
        with torch.enable_grad():
            for number, (batch, index, size) in enumerate(batches, 1):
                self.run_batch(batch, index, size, None, is_final=number == len(batches))
        self.update.finish_gradients(self.optimizer)
        self._clip()
