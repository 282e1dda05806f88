"""Running a module on its ``example_input_array``, and leaving no trace."""

from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import nn

from torchere.accelerators import CPUAccelerator
from torchere.batches.nesting import is_shared_out, move_to_device


def run_example(module: Any) -> None:
    """Call ``forward`` in eval mode, unless there is no example, or a tensor is lazy or sharded."""
    example, tensors = getattr(module, "example_input_array", None), [*chain(module.parameters(), module.buffers())]
    # A forward pass would initialise lazy layers, on this rank alone and with other random numbers than training's.
    if example is None or any(is_shared_out(tensor) or nn.parameter.is_lazy(tensor) for tensor in tensors):
        return
    device = getattr(module, "device", tensors[0].device if tensors else torch.device("cpu"))
    with ExitStack() as stack, torch.no_grad():
        if trainer := getattr(module, "_trainer", None):
            stack.enter_context(trainer.accelerator.isolated_random_state())
            stack.enter_context(trainer.precision_plugin.forward_context())
            example = trainer.precision_plugin.convert_input(example)
        else:
            stack.enter_context(CPUAccelerator().isolated_random_state())
            if device.type not in ("cpu", "meta"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.callback(_restore_modes, [(part, part.training) for part in module.modules()])
        module.eval()
        example = move_to_device(example, device)
        arguments = () if isinstance(example, dict) else example if isinstance(example, (list, tuple)) else (example,)
        module(*arguments, **example if isinstance(example, dict) else {})


def takes_hooks(layer: nn.Module) -> bool:
    return not isinstance(layer, torch.jit.ScriptModule)


def _restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Parents come before their children. A layer's own ``train`` may do more than set the flag."""
    for part, is_training in modes:
        if part.training != is_training:
            part.train(is_training)


def parts_of(module: nn.Module, max_depth: int) -> dict[str, nn.Module]:
    return {name: part for name, part in module.named_modules() if name and not 0 <= max_depth <= name.count(".")}
