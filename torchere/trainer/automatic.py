"""One update, from forward pass to scheduler: the weighted mean over its micro-batches and ranks.

Backward sees each loss times ``weight / (unit * accumulate)``, where ``unit`` is the weight of a typical batch.
That is near ``1 / accumulate`` however large the weights are, so they cannot overflow float16. Once the update's
total weight is known the gradients are corrected, which for full batches is by 1, and so not at all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.batches.step_output import loss_weight, training_loss
from torchere.data.distributed_loader import NO_BATCH
from torchere.errors import ConfigurationError
from torchere.hooks import overrides
from torchere.module import Module
from torchere.trainer.optimizers import needs_closure
from torchere.trainer.ragged import RaggedRound, leaving_no_trace, unlogged
from torchere.trainer.updates import Updates

if TYPE_CHECKING:
    from torchere.trainer.run import Run

_ROUNDING = 1e-6  # Weights may come back from the ranks in float32.


class AutomaticUpdates(Updates):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        (self.optimizer,) = self.trainer.optimizers
        self._by_weight = self.trainer.loss_weighting != "equal"
        self._own_zero_grad = overrides(self.module, "optimizer_zero_grad", Module)
        self._own_clipping = overrides(self.module, "configure_gradient_clipping", Module)
        self._own_step = overrides(self.module, "optimizer_step", Module)
        self._is_compiled = run.compiler is not None
        self._all_must_step = self.strategy.needs_every_rank_to_step
        self._needs_closure = needs_closure(self.optimizer)
        self._keeps_loss = self._own_step or self.trainer.progress_bar_callback is not None
        self._rounds: list[tuple[Any, int, int | None]] = []  # Kept only for a closure to evaluate again.
        self._index = 0
        self._unit = 0.0
        self._is_settled = False
        self._stepped: bool | Tensor = False

    def round(self, batch: Any, index: int, size: int | None, ragged: RaggedRound | None, is_last: bool) -> Any:
        if not self.pending:
            self._accumulate = self.trainer.accumulate_grad_batches
        closes = is_last or self.pending + 1 >= self._accumulate
        if self._needs_closure:
            self._rounds.append((batch, index, size))
        output = self._forward_and_backward(batch, index, size, ragged, closes)
        if closes:
            self._update()
        return output

    def flush(self) -> None:
        self._forward_and_backward(NO_BATCH, self._index, None, ragged=None, closes=True)
        self._update()

    def _forward_and_backward(
        self, batch: Any, index: int, size: int | None, ragged: RaggedRound | None, closes: bool
    ) -> Any:
        hooks, metrics = self.hooks, self.trainer.metrics
        self._index = index
        output = loss = None
        weight = 0.0
        lent = ragged.batch if ragged and self._all_must_step else NO_BATCH
        if batch is not NO_BATCH:
            forward = self.run.alone(self.run_step) if ragged else self.run_step
            output = forward(self.step, (batch, index)[: self.arity])
            if metrics.from_replicas:
                metrics.join_replicas()
            loss = training_loss(output)
        if loss is not None:
            weight = 1 if size is None else size
            weight = weight if output is loss else loss_weight(output, weight)
            weight = weight if self._by_weight else float(weight > 0)
        if not weight:  # The mean of no terms is often NaN.
            loss = self._weightless(batch, loss, lent, index) if self._all_must_step else None
        if not self.pending:
            self._begin_window(index)
        if not self._is_settled:
            unit = weight if self.world_size == 1 else self.strategy.agree([weight])[0] / self.world_size
            if 0 < self._unit < unit:
                self.accelerator.scale_gradients(self.optimizer, self._unit / unit)
            self._unit = unit if unit > self._unit else self._unit

        if loss is not None and weight:
            if self._keeps_loss:
                metrics.latest_loss = loss.detach()
            self._weight += weight
            if self._needs_closure:
                self._weighted_loss += weight * loss.item()
            if (share := weight / (self._unit * self._accumulate)) != 1:
                loss = loss * share
            if hooks.before_backward:
                hooks.before_backward(loss)
        wishes = self.run.wishes() if self.world_size > 1 else ()
        sums = self.backward(loss, self.differentiate, (self._weight, *wishes) if closes else None)
        if weight and hooks.after_backward:
            hooks.after_backward()
        elif hooks.after_backward and closes and self.world_size > 1 and sums[0] and (ragged or batch is not NO_BATCH):
            with unlogged(self.run, None):  # This rank has the others' gradients, and must treat them as they do.
                hooks.after_backward()

        if self._is_compiled and not closes and not self.pending:
            self.copy_gradients_out_of_graph()
        self.pending = 0 if closes else self.pending + 1
        if closes:
            self._total, *self.wishes = sums
        return output

    def _weightless(self, batch: Any, loss: Tensor | None, lent: Any, index: int) -> Tensor | None:
        """A loss of 0, for a training type whose other ranks cannot get through backward without this one."""
        if batch is NO_BATCH and lent is NO_BATCH:
            return None
        if batch is NO_BATCH:
            with leaving_no_trace(self.run, lent):
                loss = training_loss(self.run.alone(self.run_step)(self.step, (lent, index)[: self.arity]))
        if loss is None or not (batch is NO_BATCH or loss.isfinite()):
            raise ConfigurationError(
                f"Under strategy={self.strategy.strategy_name!r} a rank cannot skip a batch, because the others need "
                'its share of the model. Run the model, and return a finite "loss" with "loss_weight": 0.'
            )
        return loss * 0

    def _begin_window(self, index: int) -> None:
        if self.hooks.before_zero_grad:
            self.hooks.before_zero_grad(self.optimizer)
        if self._own_zero_grad:
            self.module.optimizer_zero_grad(self.trainer.current_epoch, index, self.optimizer)
        else:
            self.optimizer.zero_grad()
        self._weight = self._weighted_loss = 0.0
        # Ranks must share a unit, so they keep one from earlier updates. A single process is free to choose anew.
        self._unit = 1.0 if not self._by_weight else self.trainer.progress.unit_weight if self.world_size > 1 else 0.0
        self._is_settled = self._unit > 0

    def _update(self) -> None:
        progress = self.trainer.progress
        if self._total > 0:
            self._finish_gradients()
            if self._own_step:
                self.module.optimizer_step(progress.epoch, self._index, self.managed[0], self._closure())
            else:
                self._stepped = self.optimizer_step(self.optimizer, self._closure() if self._needs_closure else None)
            if self.precision.scales_loss:
                self.precision.update_scale()
            if self.world_size > 1 and self._by_weight:
                typical = self._total / (self.world_size * self._accumulate)
                progress.unit_weight = typical if typical > self._unit * (1 + _ROUNDING) else self._unit
        self._rounds.clear()
        progress.updates += 1
        progress.global_step += 1
        # Reading _stepped may wait for the device, so it is read only where a scheduler depends on it.
        if self.schedulers.any_per_step:
            if self._stepped:
                progress.stepped_in_epoch = True
                self.schedulers.step("step", progress.global_step)
        elif not progress.stepped_in_epoch:
            progress.stepped_in_epoch = not self.trainer.lr_scheduler_configs or bool(self._stepped)
        self._stepped = False

    def _finish_gradients(self) -> None:
        trainer, optimizer = self.trainer, self.optimizer
        correction = self._unit * self._accumulate * self.world_size / self._total if self._by_weight else 1.0
        is_needed = not -_ROUNDING < correction - 1 < _ROUNDING
        if is_needed or self.precision.scales_loss:
            self.accelerator.finish_gradients(optimizer, correction if is_needed else 1.0)
        if self.hooks.before_optimizer_step:
            self.hooks.before_optimizer_step(optimizer)
        if self._own_clipping:
            self.module.configure_gradient_clipping(
                optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            )
        elif trainer.gradient_clip_val:
            self.accelerator.clip_gradients(
                optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm or "norm"
            )

    def step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> None:
        """For a module with an ``optimizer_step`` of its own."""
        self._stepped |= self.optimizer_step(optimizer, closure, **kwargs)

    def _closure(self) -> Callable[[], Tensor | None]:
        """Its first call finds the work done. Each later one evaluates the whole window again, on all ranks."""
        calls = 0

        def closure() -> Tensor | None:
            nonlocal calls
            calls += 1
            if not self._needs_closure:
                return self.trainer.metrics.latest_loss
            if calls > 1:
                for position, (batch, index, size) in enumerate(self._rounds, 1):
                    self._forward_and_backward(batch, index, size, None, closes=position == len(self._rounds))
                self._finish_gradients()
            # A line search must see one loss, or the ranks would take different steps.
            (weighted_loss,) = self.strategy.agree([self._weighted_loss])
            total = self._total if self._by_weight else self._accumulate * self.world_size
            return torch.tensor(weighted_loss / total, dtype=torch.promote_types(self.module.dtype, torch.float32))

        return closure
