"""Steps under ``torch.compile``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchere.batches.nesting import map_tensors
from torchere.configs import to_builtin
from torchere.errors import ConfigurationError
from torchere.module import Module

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def options_for(choice: bool | str | dict[str, Any]) -> dict[str, Any] | None:
    """The keywords of ``torch.compile`` that ``Trainer(compile=choice)`` stands for."""
    choice = to_builtin(choice)
    if isinstance(choice, dict):
        return choice
    if choice not in (None, False, True, *_MODES):
        raise ConfigurationError(
            f"compile={choice!r}: pass True, one of {', '.join(map(repr, _MODES))}, or torch.compile's keywords."
        )
    return {"mode": choice} if isinstance(choice, str) else {} if choice else None


def compiled(step: Callable[..., Any], module: Module, compiler: Compiler) -> Callable[..., Any]:
    """Inside compiled code ``self.log`` only notes its arguments, which breaks no graph. They are logged after it."""
    inner, notes = compiler(step), vars(module).setdefault("_compiled_logs", [])

    def run(*args: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        notes.clear()
        output = inner(*args)
        for note in notes:
            module.trainer.metrics.log(*note)
        notes.clear()
        return map_tensors(output, torch.clone)  # A CUDA graph writes the next step's output into the same memory.

    return run
