"""Optimisation that ``training_step`` does itself, through the same pieces as the automatic kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.data.distributed_loader import NO_BATCH
from torchere.distributed.agreement import agree_and_compare
from torchere.errors import RankError
from torchere.trainer.ragged import RaggedRound, leaving_no_trace
from torchere.trainer.updates import Updates

if TYPE_CHECKING:
    from torchere.trainer.run import Run


class ManualUpdates(Updates):
    """Every backward pass averages over the ranks, weighing each by its number of samples.

    Only the step knows which passes and optimizer steps it makes. So a rank without a batch runs it on
    a borrowed one, with weight 0.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._weight = 1.0
        self._ragged = False
        self._guard = ExitStack()
        self._unstepped = list(self.trainer.optimizers)

    def round(self, batch: Any, index: int, size: int | None, ragged: RaggedRound | None, is_last: bool) -> Any:
        self._ragged, self._unstepped = ragged is not None, list(self.trainer.optimizers)
        lent = ragged.batch if ragged else None
        if batch is NO_BATCH:
            with leaving_no_trace(self.run, lent):
                output = self._run_step(lent, index, 0)
        else:
            by_size = size is not None and self.trainer.loss_weighting != "equal"
            output = self._run_step(batch, index, size if by_size else 1)
        self.precision.update_scale()  # Not after each step: other optimizers' gradients carry the same scale.
        self.trainer.progress.updates += 1
        self.wishes = self._agree("end", *self.run.wishes())
        return output

    def loose_gradients(self) -> dict[str, Tensor]:
        """The step may be accumulating for any optimizer that it left alone."""
        waiting = {p for optimizer in self._unstepped for group in optimizer.param_groups for p in group["params"]}
        named = self.module.named_parameters()
        return {name: p.grad.to("cpu", copy=True) for name, p in named if p in waiting and p.grad is not None}

    def release_gradients(self) -> None:
        """Only the step knows which it still needs, so all are kept."""
        if self.run.compiler:
            self.copy_gradients_out_of_graph()

    def _agree(self, point: str, *numbers: float) -> Sequence[float]:
        """The numbers' sums, if all ranks are at this point of their step."""
        if self.world_size == 1:
            return numbers
        padded, place = [*numbers, *[0] * (3 - len(numbers))], (point, self.trainer.progress.global_step)
        sums, all_alike = agree_and_compare(self.strategy.agree, self.world_size, padded, place)
        if not all_alike:
            raise RankError(
                "With manual optimisation all ranks must make the same calls of manual_backward and optimizer.step, "
                "but in this round they did not. To skip a batch, multiply its loss by 0, or decide for all with "
                "trainer.strategy.reduce_boolean_decision()."
            )
        return sums[: len(numbers)]

    def _run_step(self, batch: Any, index: int, weight: Any) -> Any:
        self._weight = weight
        with self._guard:
            if self._ragged:
                self._guard.enter_context(self.strategy.uneven_round())
            return self.run_step(self.step, (batch, index)[: self.arity])

    @contextmanager
    def _on_all_ranks(self) -> Iterator[None]:
        """Leave the step's precision context, and its ban on collectives in a ragged round."""
        self._guard.close()
        with self.precision.outside_forward():
            yield
        if self._ragged:
            self._guard.enter_context(self.strategy.uneven_round())

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self._on_all_ranks():
            (total,) = self._agree("backward", self._weight)
            share = self._weight * self.world_size / total
            self.hooks.before_backward(loss)
            differentiate = partial(_call_with, self.differentiate, args, kwargs)
            self.backward(loss if share == 1 else loss * share, differentiate, votes=())
            self.hooks.after_backward()

    def clip(self, optimizer: Any, limit: float | None, algorithm: str | None) -> None:
        with self._on_all_ranks():
            super().clip(optimizer, limit, algorithm)

    def step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        loss = None

        def evaluate() -> Any:
            nonlocal loss
            assert closure is not None
            with torch.enable_grad(), self.step.context():
                loss = closure()
            self._guard.close()
            self.accelerator.finish_gradients(optimizer)
            self.hooks.before_optimizer_step(optimizer)
            return loss if loss is None or self.world_size == 1 else self._mean_over_ranks(loss)

        if closure and self.precision.scales_loss:  # The scaler must see the gradients before it allows a step.
            loss, closure = closure(), None
        with self._on_all_ranks():
            if closure is None:
                self.accelerator.finish_gradients(optimizer)
                self.hooks.before_optimizer_step(optimizer)
            self.optimizer_step(optimizer, closure and evaluate, **kwargs)
        self.trainer.progress.global_step += 1
        self._unstepped = [other for other in self._unstepped if other is not optimizer]
        return loss

    def _mean_over_ranks(self, loss: Tensor) -> Tensor:
        """A line search must see one loss, or the ranks would take different steps."""
        weighted, total = self._agree("loss", self._weight * loss.item(), self._weight)
        return loss.new_tensor(weighted / total)


def _call_with(function: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any], loss: Tensor) -> None:
    function(loss, *args, **kwargs)
