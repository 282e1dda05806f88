"""A table of the model's parts, printed as training starts."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchere import argument_checks as check
from torchere.argument_checks import checked
from torchere.batches.nesting import is_sharded, move_to_device, tensors_in
from torchere.callbacks.base import Callback
from torchere.console import print_table
from torchere.hooks import overrides
from torchere.module import Module

if TYPE_CHECKING:
    from torchere.trainer import Trainer


class ModelSummary(Callback):
    """Lists the submodules down to ``max_depth`` (-1 for all, 0 for no table), with their parameters and modes.

    If the module has an ``example_input_array``, it also shows the shape that each returns for it, unless some
    layer is still lazy.
    """

    max_depth: int = checked(check.whole_number, least=-1, optional=True)

    def __init__(self, max_depth: int = 1) -> None:
        self.max_depth = max_depth

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not self.max_depth or not trainer.speaks:
            return
        parts = parts_of(pl_module, self.max_depth)
        if overrides(self, "summarize", ModelSummary):
            self._call_summarize(trainer, pl_module, parts)
            return
        shapes = _output_shapes(trainer, pl_module, parts.values())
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
        titles, columns = zip(*summary_data, strict=True)
        print_table(titles, zip(*columns, strict=True), numeric=(3,))
        print(f"{total_parameters:,} parameters, {trainable_parameters:,} of them trainable, in {model_size:.3f} MB")

    def _call_summarize(self, trainer: Trainer, module: Module, parts: dict[str, nn.Module]) -> None:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            shapes = _output_shapes(trainer, module, parts.values())
        columns = {
            " ": [str(number) for number in range(len(parts))],
            "Name": list(parts),
            "Type": [type(part).__name__ for part in parts.values()],
            "Params": [_counts(part)[0] for part in parts.values()],
            "Mode": ["train" if part.training else "eval" for part in parts.values()],
        } | ({"Out sizes": [shapes.get(part, "") for part in parts.values()]} if shapes else {})
        known, modes = known_parameters(module), [part.training for part in module.modules() if part is not module]
        self.summarize(
            list(columns.items()),
            sum(parameter.numel() for parameter in known),
            sum(parameter.numel() for parameter in known if parameter.requires_grad),
            sum(parameter.numel() * parameter.element_size() for parameter in known) / 1e6,
            {"train": modes.count(True), "eval": modes.count(False)},
            total_flops=counter.get_total_flops(),
        )


def parts_of(module: nn.Module, max_depth: int) -> dict[str, nn.Module]:
    return {name: part for name, part in module.named_modules() if name and not 0 <= max_depth <= name.count(".")}


def _output_shapes(trainer: Trainer, module: Module, parts: Iterable[nn.Module]) -> dict[nn.Module, str]:
    shapes: dict[nn.Module, str] = {}
    tensors = chain(module.parameters(), module.buffers())
    # A forward pass would initialise lazy layers, on this rank alone and with other random numbers than training's.
    if module.example_input_array is None or any(is_sharded(t) or nn.parameter.is_lazy(t) for t in tensors):
        return shapes

    def note(part: nn.Module, inputs: Any, output: Any) -> None:
        shapes[part] = " ".join(str(list(tensor.shape)) for tensor in tensors_in(output))

    example = move_to_device(trainer.precision_plugin.convert_input(module.example_input_array), module.device)
    with ExitStack() as stack, torch.no_grad(), trainer.accelerator.isolated_random_state():
        stack.enter_context(trainer.precision_plugin.forward_context())
        for part in parts:
            stack.enter_context(part.register_forward_hook(note))
        stack.callback(_restore_modes, [(part, part.training) for part in module.modules()])
        module.eval()
        arguments = () if isinstance(example, dict) else example if isinstance(example, (list, tuple)) else (example,)
        module(*arguments, **example if isinstance(example, dict) else {})
    return shapes


def _restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Parents come before their children. A layer's own ``train`` may do more than set the flag."""
    for part, is_training in modes:
        if part.training != is_training:
            part.train(is_training)


def known_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]


def _counts(module: nn.Module) -> tuple[str, str]:
    """Of all parameters and of the trainable ones. A lazy parameter's size is unknown, which ``+?`` shows."""

    def count(parameters: list[nn.Parameter]) -> str:
        sizes = [parameter.numel() for parameter in parameters if not nn.parameter.is_lazy(parameter)]
        return f"{sum(sizes):,}" + ("+?" if len(sizes) < len(parameters) else "")

    parameters = list(module.parameters())
    return count(parameters), count([parameter for parameter in parameters if parameter.requires_grad])
