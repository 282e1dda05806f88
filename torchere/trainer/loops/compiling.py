"""Steps under ``torch.compile``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchere.batches.nesting import map_tensors
from torchere.configs import to_builtin
from torchere.errors import ConfigurationError
from torchere.module import Module
from torchere.trainer.logging.metrics import Metrics

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_MODES = ("update", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_UPDATE_KEYWORDS = ("mode", "backend", "options", "dynamic")


def options_for(choice: bool | str | dict[str, Any]) -> dict[str, Any] | None:
    """The keywords of ``torch.compile`` that ``Trainer(compile=choice)`` stands for."""
    choice = to_builtin(choice)
    if isinstance(choice, dict):
        if is_for_update(choice) and (unknown := [name for name in choice if name not in _UPDATE_KEYWORDS]):
            raise ConfigurationError(
                f'compile={{"mode": "update"}} has no keyword {unknown[0]!r}. It takes backend, options and dynamic.'
            )
        return choice
    if choice not in (None, False, True, *_MODES):
        raise ConfigurationError(
            f"compile={choice!r}: pass True, one of {', '.join(map(repr, _MODES))}, or torch.compile's keywords."
        )
    return {"mode": choice} if isinstance(choice, str) else {} if choice else None


def is_for_update(options: dict[str, Any] | None) -> bool:
    return options is not None and options.get("mode") == "update"


def compiled(step: Callable[..., Any], module: Module, compiler: Compiler) -> Callable[..., Any]:
    inner, notes = compiler(step), notes_of(module)

    def run(*args: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        notes.clear()
        output = inner(*args)
        log_notes(notes, module.trainer.metrics)
        return map_tensors(output, torch.clone)  # A CUDA graph writes the next step's output into the same memory.

    return run


def notes_of(module: Module) -> list[Any]:
    """Inside compiled code ``self.log`` only notes its arguments here, which breaks no graph."""
    notes: list[Any] = vars(module).setdefault("_compiled_logs", [])
    notes.clear()
    return notes


def log_notes(notes: list[Any], metrics: Metrics) -> None:
    for note in notes:
        metrics.log(*note)
    notes.clear()
