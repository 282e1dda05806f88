"""Manual optimisation: ``training_step`` calls backward and steps its optimizers itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.data.distributed_loader import NO_BATCH
from torchere.distributed.agreement import agree_and_compare
from torchere.errors import ConfigurationError, RankError
from torchere.optimization.bypasses import BypassWatch
from torchere.trainer.loops.optimization import Optimization
from torchere.trainer.loops.uneven import UnevenRound, dummy_step

if TYPE_CHECKING:
    pass


class ManualOptimization(Optimization):
    """Every backward pass averages over the ranks, weighing each by its number of samples.

    Only the step knows which passes and optimizer steps it makes. So a rank without a batch runs it on
    a dummy batch, with weight 0.
    """

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        if batches := self.trainer.batches_per_update:
            raise ConfigurationError(
                f"With automatic_optimization = False the step makes its own updates, so batches_per_update={batches} "
                "cannot hold. Leave it out, or return the loss and let the Trainer optimise."
            )
        self._weight = 1.0
        self._is_uneven = False
        self._ban_on_collectives = ExitStack()
        self._unstepped = list(self.optimizers)
        self._bypasses = BypassWatch(self.trainer.accelerator)

    def run_batch(self, batch: Any, index: int, size: int | None, uneven: UnevenRound | None, is_final: bool) -> Any:
        self.follow_optimizers()
        self._is_uneven, self._unstepped = uneven is not None, list(self.optimizers)
        self._weight = 0 if batch is NO_BATCH else 1 if size is None or self.update.weights.equal else size
        if uneven is None:
            output = self.run_step(self.step, (batch, index)[: self.arity])
        else:
            output = self._run_in_uneven_round(uneven, index)
        if self.has_other_ranks:
            self.stop_requests = self._sum_over_ranks("end", *self.stopping.requests())
        return output

    def _run_in_uneven_round(self, uneven: UnevenRound, index: int) -> Any:
        batch = uneven.batch
        with dummy_step(self.trainer, batch) if uneven.is_idle else nullcontext(), self._ban_on_collectives:
            self._ban_on_collectives.enter_context(self.strategy.uneven_round())
            return self.run_step(self.step, (batch, index)[: self.arity])

    def finish_update(self) -> None:
        self._bypasses.check_gradients_are_unused()
        self.update.end()
        self.trainer.progress.updates += 1

    def unapplied_gradients(self) -> dict[str, Tensor]:
        """The step may be accumulating for any optimizer that it left alone."""
        waiting = {p for optimizer in self._unstepped for group in optimizer.param_groups for p in group["params"]}
        names = {name for name, parameter in self.module.named_parameters() if parameter in waiting}
        gradients = self.strategy.named_gradients()
        return {name: gradient.to("cpu", copy=True) for name, gradient in gradients.items() if name in names}

    def release_gradients(self) -> None:
        """Only the step knows which it still needs, so all are kept."""
        if self.is_compiled:
            self.copy_gradients_out_of_graph()

    # What the step calls

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._bypasses.check_gradients_are_unused()
        with self._on_all_ranks():
            (total,) = self._sum_data_parallel("backward", self._weight)
            share = self._weight * self.strategy.data_parallel_size / total
            self.update.add_and_average(loss, share, partial(_call_with, self.differentiate, args, kwargs))
        self._bypasses.after_backward(self.optimizers)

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
            self._ban_on_collectives.close()
            self.update.finish_gradients(optimizer)
            return self._mean_over_ranks(loss) if loss is not None and self.has_other_ranks else loss

        if closure and self.precision.scales_loss:  # The scaler must see the gradients before it allows a step.
            loss, closure = closure(), None
        with self._on_all_ranks():
            if closure is None:
                self.update.finish_gradients(optimizer)
            self.update.step(optimizer, closure and evaluate, **kwargs)
        self._bypasses.after_step(optimizer)
        self.trainer.progress.global_step += 1
        self._unstepped = [other for other in self._unstepped if other is not optimizer]
        return loss

    @contextmanager
    def _on_all_ranks(self) -> Iterator[None]:
        """Leave the step's precision context, and its ban on collectives in an uneven round."""
        self._ban_on_collectives.close()
        with self.precision.outside_forward():
            yield
        if self._is_uneven:
            self._ban_on_collectives.enter_context(self.strategy.uneven_round())

    def _mean_over_ranks(self, loss: Tensor) -> Tensor:
        """A line search must see one loss, or the ranks would take different steps."""
        weighted, total = self._sum_data_parallel("loss", self._weight * loss.item(), self._weight)
        return loss.new_tensor(weighted / total)

    def _sum_data_parallel(self, point: str, *numbers: float) -> Sequence[float]:
        if not self.has_other_ranks:
            return numbers
        ranks_per_batch = self.strategy.world_size // self.strategy.data_parallel_size
        return [total / ranks_per_batch for total in self._sum_over_ranks(point, *numbers)]

    def _sum_over_ranks(self, point: str, *numbers: float) -> Sequence[float]:
        """Raises unless all ranks are at this point of their step."""
        padded = [*numbers, *[0] * (3 - len(numbers))]  # Ranks at different points must still send equally many.
        where = (point, self.trainer.progress.global_step)
        sums, all_alike = agree_and_compare(self.strategy.agree, self.strategy.world_size, padded, where)
        if not all_alike:
            raise RankError(
                "With manual optimisation all ranks must make the same calls of manual_backward and optimizer.step, "
                "but in this round they did not. To skip a batch, multiply its loss by 0, or decide for all with "
                "trainer.strategy.reduce_boolean_decision()."
            )
        return sums[: len(numbers)]


def _call_with(function: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any], loss: Tensor) -> None:
    function(loss, *args, **kwargs)
