"""A table of the model's parts, printed as training starts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.batches.nesting import tensors_in, whole_shape
from torchere.callbacks.base import Callback
from torchere.callbacks.example_pass import parts_of, run_example, takes_hooks
from torchere.console import print_table
from torchere.hooks import overrides
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class ModelSummary(Callback):
    """Lists the submodules down to ``max_depth`` (-1 for all, 0 for no table), with their parameters and modes.

    If the module has an ``example_input_array``, it also shows the shape that each returns for it, unless some
    layer is still lazy. Other keywords are passed to an override of ``summarize``.
    """

    max_depth: int = checked(check.whole_number, least=-1, optional=True)

    _summarize_kwargs: Mapping[str, Any] = {}

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        unused = () if overrides(self, "summarize", ModelSummary) else summarize_kwargs
        for name in unused:
            if name != "header_style":  # Lightning's RichModelSummary takes this. The table here has one style.
                check.reject(self, name, summarize_kwargs[name], "only an override of summarize would use this.")
        self.max_depth, self._summarize_kwargs = max_depth, summarize_kwargs

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not self.max_depth or not trainer.speaks:
            return
        if overrides(self, "summarize", ModelSummary):
            self._call_summarize(pl_module)
            return
        parts = parts_of(pl_module, self.max_depth)
        shapes = _output_shapes(pl_module, parts.values())
        rows = [
            (name, type(part).__name__, *_counts(part), "train" if part.training else "eval", shapes.get(part, ""))
            for name, part in parts.items()
        ]
        total = ("total", type(pl_module).__name__, *_counts(pl_module), "", "")
        header = ("module", "class", "parameters", "trainable", "mode", "output" if shapes else "")
        print_table(header, [*rows, total], numeric=(2, 3))

    @staticmethod
    def summarize(
        summary_data: list[tuple[str, list[str]]],
        total_parameters: int,
        trainable_parameters: int,
        model_size: float,
        total_training_modes: dict[str, int],
        total_flops: int = 0,
        **summarize_kwargs: Any,
    ) -> None:
        """Override this to show the summary in another way. It gets each column's title and cells, and megabytes."""
        from torchere.callbacks.layer_summaries import totals_line

        titles, columns = zip(*summary_data, strict=True)
        print_table(titles, zip(*columns, strict=True), numeric=(3,))
        print(totals_line(total_parameters, trainable_parameters, model_size))

    def _call_summarize(self, module: Module) -> None:
        from torchere.callbacks import layer_summaries  # Imported late: the default table counts no FLOPs.

        summary = layer_summaries.ModelSummary(module, self.max_depth)
        self.summarize(
            summary._get_summary_data(),
            summary.total_parameters,
            summary.trainable_parameters,
            summary.model_size,
            summary.total_training_modes,
            total_flops=summary.total_flops,
            **self._summarize_kwargs,
        )


def _output_shapes(module: Module, parts: Iterable[nn.Module]) -> dict[nn.Module, str]:
    shapes: dict[nn.Module, str] = {}

    def note(part: nn.Module, inputs: Any, output: Any) -> None:
        shapes[part] = " ".join(str(list(tensor.shape)) for tensor in tensors_in(output))

    with ExitStack() as stack:
        for part in filter(takes_hooks, parts if module.example_input_array is not None else ()):
            stack.enter_context(part.register_forward_hook(note))
        run_example(module)
    return shapes


def _counts(module: nn.Module) -> tuple[str, str]:
    """Of all parameters and of the trainable ones. A lazy parameter's size is unknown, which ``+?`` shows."""

    def count(parameters: list[nn.Parameter]) -> str:
        sizes = [whole_shape(parameter).numel() for parameter in parameters if not nn.parameter.is_lazy(parameter)]
        return f"{sum(sizes):,}" + ("+?" if len(sizes) < len(parameters) else "")

    parameters = list(module.parameters())
    return count(parameters), count([parameter for parameter in parameters if parameter.requires_grad])
