"""A table of the model's parts, printed as training starts."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchere.batches.nesting import is_sharded, move_to_device, tensors_in
from torchere.callbacks.base import Callback
from torchere.console import print_table
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class ModelSummary(Callback):
    """Lists the submodules down to ``max_depth`` (-1 for all, 0 for no table), with their parameters and modes.

    If the module has an ``example_input_array``, it also shows the shape that each returns for it.
    """

    def __init__(self, max_depth: int = 1) -> None:
        self.max_depth = max_depth

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not self.max_depth or not trainer.speaks:
            return
        named = pl_module.named_modules()
        parts = {
            name: part for name, part in named if name and (self.max_depth < 0 or name.count(".") < self.max_depth)
        }
        shapes = _output_shapes(trainer, pl_module, parts.values())
        rows = [
            (name, type(part).__name__, *_counts(part), "train" if part.training else "eval", shapes.get(part, ""))
            for name, part in parts.items()
        ]
        total = ("total", type(pl_module).__name__, *_counts(pl_module), "", "")
        header = ("module", "class", "parameters", "trainable", "mode", "output" if shapes else "")
        print_table(header, [*rows, total], numeric=(2, 3))


def _output_shapes(trainer: Trainer, module: Module, parts: Iterable[nn.Module]) -> dict[nn.Module, str]:
    shapes: dict[nn.Module, str] = {}
    if module.example_input_array is None or any(map(is_sharded, module.parameters())):
        return shapes

    def note(part: nn.Module, inputs: Any, output: Any) -> None:
        shapes[part] = " ".join(str(list(tensor.shape)) for tensor in tensors_in(output))

    example = move_to_device(trainer.precision_plugin.convert_input(module.example_input_array), module.device)
    with ExitStack() as stack, torch.no_grad(), trainer.accelerator.isolated_random_state():
        stack.enter_context(trainer.precision_plugin.forward_context())
        for part in parts:
            stack.enter_context(part.register_forward_hook(note))
        for part in module.modules():
            stack.callback(setattr, part, "training", part.training)
        module.eval()
        arguments = () if isinstance(example, dict) else example if isinstance(example, (list, tuple)) else (example,)
        module(*arguments, **example if isinstance(example, dict) else {})
    return shapes


def _counts(module: nn.Module) -> tuple[str, str]:
    parameters = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return f"{sum(parameter.numel() for parameter in parameters):,}", f"{trainable:,}"
