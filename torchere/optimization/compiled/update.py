"""Running the graphs, and leaving gradients, optimizer and loss scale as an eager update leaves them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchere.accelerators import Accelerator
from torchere.internals.optimizers import mark_as_stepped
from torchere.internals.tensors import add_all, multiply_all
from torchere.optimization.compiled import graphs
from torchere.optimization.compiled.compiler import Compiler, OneGraph
from torchere.optimization.compiled.optimizer import OptimizerReader


class CompiledUpdate:
    """Each method that raises ``NotOneGraph`` has changed nothing, so that the caller can take another way.

    ``read_before`` lists the caller's objects that the step must not assign to, if a whole update is to be one graph.
    """

    def __init__(
        self, accelerator: Accelerator, compiler: Compiler, read_before: Callable[[], Iterable[object]]
    ) -> None:
        self._precision, self._device = accelerator.precision_plugin, accelerator.training_type_plugin.root_device
        self._reader = OptimizerReader(self._device)
        self._whole_update = OneGraph(compiler, graphs.whole_update, read_before)
        self._batch_gradients = OneGraph(compiler, graphs.batch_gradients)
        self._overflow_report = torch.optim.SGD([torch.zeros((), device=self._device)])

    @property
    def has_run(self) -> bool:
        return bool(self._whole_update.calls or self._batch_gradients.calls)

    # A whole update

    def run_whole(
        self, step: Callable[..., Any], optimizer: Optimizer, limit: float | None, algorithm: str | None, *args: Any
    ) -> Any:
        """The step's output, its loss, and a result for ``finish_whole``."""
        scale = self._loss_scale() if self._precision.scales_loss else None
        clipping = (algorithm or "norm") if limit else None
        return self._whole_update(step, args, self._reader.read(optimizer, limit or 0.0), clipping, scale)

    def finish_whole(self, optimizer: Optimizer, parameters: list[Tensor], result: Any) -> bool | Tensor:
        """For a loss that had weight. Returns whether the step took effect, which may be still on the device."""
        gradients, is_finite, is_left = result
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        if is_finite is not None:
            self._adjust_loss_scale(is_finite)
        if is_left and (is_finite is None or is_finite):
            optimizer.step()
        mark_as_stepped(optimizer)
        return True if is_finite is None else is_finite

    def _loss_scale(self, factor: float = 1.0) -> Tensor:
        scaled: list[Tensor] = []
        self._precision.backward(torch.full((), factor, dtype=torch.float32, device=self._device), scaled.append)
        return scaled[0]

    def _adjust_loss_scale(self, is_finite: Tensor) -> None:
        """The scaler learns of overflow only by unscaling gradients. It is shown one that stands for all."""
        self._overflow_report.param_groups[0]["params"][0].grad = torch.where(is_finite, 0.0, torch.inf).float()
        self._precision.unscale(self._overflow_report)
        self._precision.update_scale()

    # An update in parts

    def run_batch(
        self, step: Callable[..., Any], parameters: list[Tensor], batches: int, *args: Any
    ) -> tuple[Any, Tensor | None, Callable[[float], None]]:
        """The step's output, its loss, and a function that adds a share of its gradients to the parameters'.

        The share is known only afterwards. It is near ``1 / batches``, which float16 needs before backward.
        """
        expected = 1 / batches if self._precision.scales_loss else 1.0
        scale = self._loss_scale(expected) if self._precision.scales_loss else None
        output, loss, gradients = self._batch_gradients(step, args, parameters, scale)
        return output, loss, partial(_accumulate, parameters, gradients, expected)


def _accumulate(parameters: list[Tensor], gradients: graphs.Gradients, expected: float, share: float) -> None:
    new = {p: gradient for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
    if share != expected:
        multiply_all(list(new.values()), share / expected)
    totals, additions = [], []
    for parameter, gradient in new.items():
        if parameter.grad is None:
            parameter.grad = gradient
        else:
            totals.append(parameter.grad)
            additions.append(gradient)
    add_all(totals, additions)
