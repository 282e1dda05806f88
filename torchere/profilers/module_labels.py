"""Naming each layer's forward pass in the trace of torch's profiler."""

import threading
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn


class RegisterRecordFunction:
    """Within this context, each submodule's forward pass is a range that bears its class and its path."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._handles: list[Any] = []

    def __enter__(self) -> None:
        for path, layer in self._model.named_modules():
            if path and not isinstance(layer, torch.jit.ScriptModule):  # Those take no hooks.
                label = f"[pl][module]{type(layer).__module__}.{type(layer).__name__}: {path}"
                ranges: dict[int, list[Any]] = defaultdict(list)  # By thread: dp's replicas share their hooks.
                self._handles.append(layer.register_forward_pre_hook(partial(_open_range, ranges, label), prepend=True))
                self._handles.append(layer.register_forward_hook(partial(_close_range, ranges), always_call=True))

    def __exit__(self, *exception: object) -> None:
        while self._handles:
            self._handles.pop().remove()


def _open_range(ranges: dict[int, list[Any]], label: str, *arguments: Any) -> None:
    if not torch.compiler.is_compiling():
        ranges[threading.get_ident()].append(torch.profiler.record_function(label).__enter__())


def _close_range(ranges: dict[int, list[Any]], *arguments: Any) -> None:
    if not torch.compiler.is_compiling() and (open_ranges := ranges[threading.get_ident()]):
        open_ranges.pop().__exit__(None, None, None)
