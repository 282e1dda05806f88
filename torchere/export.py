"""Turning a module into a file that runs without its Python class: ONNX, or TorchScript."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from torchere import argument_checks as check
from torchere.errors import ConfigurationError
from torchere.plugins.io.base import Location
from torchere.plugins.io.torch_io import file_system

if TYPE_CHECKING:
    from torchere.module import Module


def to_onnx(module: Module, file: Any, sample: Any, options: dict[str, Any]) -> Any:
    if find_spec("onnx") is None:
        raise ModuleNotFoundError("to_onnx needs onnx. Run pip install onnx onnxscript.")
    sample = _as_input(module, sample, "to_onnx", "input_sample")
    with _evaluating(module), readable_by_jit(module):
        return torch.onnx.export(module, sample, os.fspath(file) if isinstance(file, os.PathLike) else file, **options)


def to_torchscript(module: Module, file: Location | None, method: Any, sample: Any, options: dict[str, Any]) -> Any:
    check.choice(None, "method", method, ("script", "trace"))
    with _evaluating(module), readable_by_jit(module), torch.no_grad():
        if method == "script":
            exported = torch.jit.script(module, **options)
        else:
            sample = _as_input(module, sample, 'method="trace"', "example_inputs")
            if options.get("check_inputs") is not None:
                options = options | {"check_inputs": _transferred(module, options["check_inputs"])}
            exported = torch.jit.trace(module, sample, **options)
    if file is not None:
        system, path = file_system(file)
        with system.open(path, "wb") as opened:
            torch.jit.save(exported, opened)
    return exported


def _as_input(module: Module, sample: Any, needed_by: str, argument: str) -> Any:
    sample = module.example_input_array if sample is None else sample
    if sample is None:
        raise ConfigurationError(f"{needed_by} needs an input. Pass {argument}, or set self.example_input_array.")
    return _transferred(module, sample)


def _transferred(module: Module, batch: Any) -> Any:
    batch = module.transfer_batch_to_device(module.on_before_batch_transfer(batch, 0), module.device, 0)
    return module.on_after_batch_transfer(batch, 0)


@contextmanager
def _evaluating(module: Module) -> Iterator[None]:
    """Each layer gets its own mode back, so one that was frozen by ``eval()`` stays so."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, is_training in modes.items():  # Outer layers come first, and ``train`` sets all below them.
            if layer.training != is_training:
                layer.train(is_training)


@contextmanager
def readable_by_jit(module: Module) -> Iterator[None]:
    """TorchScript reads every attribute, and ``trainer`` raises while there is none. False stands for it meanwhile."""
    detached: list[Any] = [part for part in module.modules() if getattr(part, "_trainer", False) is None]
    for part in detached:
        part._trainer = False
    try:
        yield
    finally:
        for part in detached:
            part._trainer = None
