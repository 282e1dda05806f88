"""Telling whether a checkpoint that nobody named is this model's, or another trial's."""

from typing import Any

from torch import Tensor

from torchere.batches.nesting import map_tensors
from torchere.datamodule import DataModule
from torchere.hyperparameters import HyperparametersMixin, identity_of, storable
from torchere.large_values import abridged
from torchere.module import Module
from torchere.plain_values import without_derived


def identity(module: Module, datamodule: DataModule | None) -> dict[str, dict[str, Any]]:
    """The hyperparameters of both, by the prefix of their keys in a checkpoint."""
    return {prefix: identity_of(owner) for prefix, owner in _owners(module, datamodule).items()}


def _owners(module: Module, datamodule: DataModule | None) -> dict[str, HyperparametersMixin]:
    return {"": module} if datamodule is None else {"": module, "datamodule_": datamodule}


def differences(checkpoint: dict[str, Any], module: Module, datamodule: DataModule | None) -> list[str]:
    found = []
    if (saved_class := checkpoint.get("model_class")) not in (None, type(module).__qualname__):
        found.append(f"it holds a {saved_class}, not a {type(module).__qualname__}")
    for prefix, owner in _owners(module, datamodule).items():
        if not prefix or f"{prefix}hyper_parameters" in checkpoint:
            found += _differences(checkpoint, prefix, identity_of(owner), storable(owner.hparams)[0])
    return found


def _differences(checkpoint: dict[str, Any], prefix: str, own: dict[str, Any], in_full: dict[str, Any]) -> list[str]:
    """A value fits if the saved run began with it, or had come to it.

    ``own`` has checksums for the large values, as a saved identity may. ``in_full`` has the values themselves.
    """
    stored = dict(checkpoint.get(f"{prefix}hyper_parameters", {}))
    unknown = {name: own.get(name) for name in checkpoint.get(f"{prefix}hparams_left_out", ())}
    at_start = checkpoint.get("loops", {}).get("identity", {}).get(prefix, unknown | stored)
    at_save = at_start | stored

    def fits(name: str) -> bool:
        value, began_with = in_full.get(name, own.get(name)), at_start.get(name)
        return _same(abridged(began_with), own.get(name)) or _same(began_with, value) or _same(at_save.get(name), value)

    return [
        f"{name} was {abridged(at_start.get(name))!r} and is {own.get(name)!r}"
        for name in at_start | own
        if not fits(name)
    ]


def _same(first: Any, second: Any) -> bool:
    first, second = (without_derived(map_tensors(value, Tensor.tolist)) for value in (first, second))
    return bool(first == second) or repr(first) == repr(second)  # NaN differs from itself.
