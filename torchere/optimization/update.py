"""The steps of one update, for a Trainer or for a hand-written loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchere.accelerators import Accelerator
from torchere.errors import ConfigurationError
from torchere.internals.optimizers import zero_grad_quickly
from torchere.optimization.weighting import LossWeights
from torchere.strategies import TrainingTypePlugin


@dataclass(frozen=True)
class UpdateHooks:
    """The caller's code within an update. A hook that is false is not called."""

    before_backward: Callable[[Tensor], Any] | None = None
    differentiate: Callable[[Tensor], None] = Tensor.backward
    after_backward: Callable[[], Any] | None = None
    before_step: Callable[[Optimizer], Any] | None = None
    """Sees the true gradients, before they are clipped."""
    timed: Callable[[str, Any], Any] | None = None
    """Wraps ``"backward"`` and ``"optimizer step"`` for a profiler."""


class Update:
    """Serves one update after another. All ranks make each call together::

        update.zero_grad(optimizer)
        update.weights.begin(len(batches))
        for number, batch in enumerate(batches, 1):
            update.add(optimizer, loss_of(batch), weight=len(batch), is_last=number == len(batches))
        update.finish_gradients(optimizer)
        update.clip(optimizer, 1.0)
        update.step(optimizer)
        update.end()

    ``zero_grad`` and ``step`` are bound once, which saves each update two Python calls.
    """

    def __init__(self, accelerator: Accelerator, hooks: UpdateHooks | None = None, equal_weights: bool = False) -> None:
        self._accelerator = accelerator
        self._strategy = strategy = accelerator.training_type_plugin
        self._precision = accelerator.precision_plugin
        self._hooks = hooks = hooks or UpdateHooks()
        self._ranks_per_batch = strategy.world_size // strategy.data_parallel_size
        self._correction = 1.0
        self.weights = LossWeights(strategy, equal_weights)
        self.votes: Sequence[float] = ()
        """The sums over all ranks of the votes that came with the latest update's last batch."""
        timed = hooks.timed or (lambda _, function: function)
        self._backward: Callable[..., Sequence[float]] = timed("backward", accelerator.backward)
        is_plain = type(strategy).zero_grad is TrainingTypePlugin.zero_grad
        self.zero_grad: Callable[[Optimizer], Any] = zero_grad_quickly if is_plain else strategy.zero_grad
        self.step: Callable[..., bool | Tensor] = timed("optimizer step", accelerator.optimizer_step)
        """``step(optimizer, closure=None)``. Returns whether it took effect, which overflow can prevent."""

    def add(
        self, optimizer: Optimizer, loss: Tensor | None, weight: float, is_last: bool, votes: Sequence[float] = ()
    ) -> None:
        """Differentiate a loss that is the mean of ``weight`` terms. A rank that has none passes a weight of 0.

        The last pass of an update averages the gradients over the ranks, and sums their ``votes`` on the way.
        """
        weights, hooks = self.weights, self._hooks
        share, factor = weights.add(weight)
        if factor != 1:
            self._accelerator.scale_gradients(optimizer, factor)
        if loss is not None and weight:
            loss = loss if share == 1 else loss * share
            if hooks.before_backward:
                hooks.before_backward(loss)
        else:
            loss = self._without_weight(loss)
        sums = self._backward(loss, hooks.differentiate, (weights.own, *votes) if is_last else None)
        if is_last:
            self._correction, self.votes = weights.settle(sums[0] / self._ranks_per_batch), sums[1:]
        if weight and hooks.after_backward:
            hooks.after_backward()

    def finish_gradients(self, optimizer: Optimizer) -> None:
        """Leave the true gradients: free of the loss scale, and corrected for uneven weights."""
        if self._correction != 1 or self._precision.scales_loss:
            self._accelerator.finish_gradients(optimizer, self._correction)
            self._correction = 1.0
        if self._hooks.before_step:
            self._hooks.before_step(optimizer)

    def clip(self, optimizer: Optimizer, limit: float, algorithm: str = "norm") -> Tensor | None:
        """By ``"norm"``, which it returns, or by ``"value"``."""
        if self._precision.scales_loss:  # A caller that steps by hand clips before the gradients are finished.
            self._accelerator.finish_gradients(optimizer)
        return self._accelerator.clip_gradients(optimizer, limit, algorithm)

    def end(self) -> None:
        """Call once all optimizers have stepped: until then, their gradients must carry the same loss scale."""
        self._precision.update_scale()

    # Other ways to add a loss

    def add_whole(self, loss: Tensor, weight: float) -> None:
        """A faster ``weights.begin`` and ``add``, for the only batch of an update in a single process."""
        hooks = self._hooks
        self.weights.take_whole(weight)
        if hooks.before_backward:
            hooks.before_backward(loss)
        self._backward(loss, hooks.differentiate, (weight,))
        if hooks.after_backward:
            hooks.after_backward()

    def add_and_average(self, loss: Tensor, share: float, differentiate: Callable[[Tensor], None]) -> None:
        """In place of ``add``, for a caller that does not know which pass is an update's last.

        ``share`` is this rank's weight, divided by the mean of all ranks' weights.
        """
        if self._hooks.before_backward:
            self._hooks.before_backward(loss)
        self._backward(loss if share == 1 else loss * share, differentiate, ())
        if self._hooks.after_backward:
            self._hooks.after_backward()

    def add_gradients(self, optimizer: Optimizer, add: Callable[[float], None], weight: float, is_last: bool) -> None:
        """In place of ``add``, where a single process has the loss's gradients already. ``add`` gets their share."""
        share, factor = self.weights.add(weight)
        if factor != 1:
            self._accelerator.scale_gradients(optimizer, factor)
        if weight:
            add(share)
        if is_last:
            self._correction = self.weights.settle(self.weights.own)
        if weight and self._hooks.after_backward:
            self._hooks.after_backward()

    def _without_weight(self, loss: Tensor | None) -> Tensor | None:
        """The mean of no terms is often NaN, so the loss is dropped, unless other ranks need this one in backward."""
        return loss * 0 if loss is not None and self._strategy.needs_every_rank_to_step else None


def check_clipping(limit: Any, algorithm: str | None) -> None:
    if limit is not None and (isinstance(limit, str) or not limit >= 0):
        raise ConfigurationError(f"gradient_clip_val={limit!r}: give a positive number, or None for no clipping.")
    if algorithm not in ("norm", "value", None):
        raise ConfigurationError(f"gradient_clip_algorithm={algorithm!r}: choose from 'norm', 'value', None.")
