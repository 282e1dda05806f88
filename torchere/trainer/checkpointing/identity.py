"""Telling whether a checkpoint that nobody named is this model's, or another trial's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torchere.checkpoint_format import loops_in
from torchere.datamodule import DataModule
from torchere.errors import warn
from torchere.hyperparameters import HyperparametersMixin, identity_of, name_of, storable
from torchere.large_values import abridged
from torchere.module import Module
from torchere.plain_values import is_mapping, is_same
from torchere.plugins.io import mapped
from torchere.trainer.checkpointing.descriptions import describe

if TYPE_CHECKING:
    from torchere.trainer.trainer import Trainer

_MOST_NAMED = 5
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")
"""Settings of torch's optimizers that change only how the step is computed."""


def identity(module: Module, datamodule: DataModule | None) -> dict[str, Any]:
    """The hyperparameters of both, by the prefix of their keys in a checkpoint, and what else tells trials apart."""
    owners = _owners(module, datamodule)
    found: dict[str, Any] = {prefix: identity_of(owner) for prefix, owner in owners.items()}
    more = {"objects": _objects(module, datamodule), "datamodule_class": datamodule and type(datamodule).__qualname__}
    return found | {key: value for key, value in more.items() if value}


def _owners(module: Module, datamodule: DataModule | None) -> dict[str, HyperparametersMixin]:
    return {"": module} if datamodule is None else {"": module, "datamodule_": datamodule}


def _objects(module: Module, datamodule: DataModule | None) -> dict[str, dict[str, Any]]:
    """Descriptions of the hyperparameters that are no plain data, from before training changed any of them."""
    found = {}
    for prefix, owner in _owners(module, datamodule).items():
        for name in storable(owner.hparams)[1]:
            value, known = owner.hparams[name], vars(owner).setdefault("_hparams_described", {})
            if name not in known or known[name][0] is not value:
                known[name] = value, describe(name, value, stop_at=(module, datamodule, module.trainer))
            found[prefix + name] = known[name][1]
    return found


def differences(checkpoint: dict[str, Any], module: Module, datamodule: DataModule | None) -> list[str]:
    """What shows the checkpoint to be another trial's. What only suggests it is a warning.

    All ranks call this, and rank 0 decides, since a checkpoint holds that rank's hyperparameters.
    """
    trainer = module.trainer
    found = _all_differences(checkpoint, module, datamodule) if trainer.is_global_zero else []
    if trainer.is_global_zero and not found and (doubts := _doubts(checkpoint, module, datamodule)):
        _warn_of(doubts, trainer)
    named: list[str] = trainer.strategy.broadcast(found[:_MOST_NAMED])
    return named


def _warn_of(doubts: list[str], trainer: Trainer) -> None:
    warn(
        f"{trainer.ckpt_path} may be another trial's: {'; '.join(doubts[:_MOST_NAMED])}. If it is, give each "
        "experiment its own logger name or dirpath. If not, pass the path itself as ckpt_path."
    )


def compare_optimizers(trainer: Trainer, own_identity: dict[str, Any], checkpoint: dict[str, Any] | None) -> None:
    """Note the settings of optimizers that were just built, and warn if those of a checkpoint that nobody named differ.

    This tells apart the trials of a module that saves no hyperparameters.
    """
    own = own_identity["optimizers"] = _settings(optimizer.param_groups for optimizer in trainer.optimizers)
    if checkpoint is None or not trainer.is_global_zero or trainer.run.call.ckpt_path not in ("last", "best"):
        return
    at_start = _saved(checkpoint).get("optimizers", {})
    at_save = _settings(state.get("param_groups", ()) for state in mapped.borrow(checkpoint, "optimizer_states"))
    if changed := [key for key in own if key in at_start and own[key] not in (at_start[key], at_save.get(key))]:
        _warn_of([f"{key} was {at_start[key]}, and fit ignores the new {own[key]}" for key in changed], trainer)


def _settings(of_optimizers: Iterable[Iterable[dict[str, Any]]]) -> dict[str, Any]:
    """The numbers in each parameter group. A scheduler keeps the rate that the group was given as ``initial_lr``."""
    found = {}
    for index, groups in enumerate(of_optimizers):
        for number, group in enumerate(groups):
            for key, value in (group | {"lr": group.get("initial_lr", group.get("lr"))}).items():
                is_numbers = set(map(type, value if type(value) is tuple else [value])) <= {bool, int, float}
                if is_numbers and key not in (*_KERNEL_CHOICES, "initial_lr"):
                    found[f"optimizers[{index}].param_groups[{number}][{key!r}]"] = value
    return found


def _all_differences(checkpoint: dict[str, Any], module: Module, datamodule: DataModule | None) -> list[str]:
    found = []
    if (saved_class := checkpoint.get("model_class")) not in (None, type(module).__qualname__):
        found.append(f"it holds a {saved_class}, not a {type(module).__qualname__}")
    for prefix, owner in _owners(module, datamodule).items():
        if not prefix or f"{prefix}hyper_parameters" in checkpoint:
            found += _differences(checkpoint, prefix, owner)
    return found or _differences_in_objects(checkpoint, _objects(module, datamodule), "settings")


def _doubts(checkpoint: dict[str, Any], module: Module, datamodule: DataModule | None) -> list[str]:
    objects = _objects(module, datamodule)
    found = _differences_in_objects(checkpoint, objects, "attributes")
    found += [
        f"{name} cannot be compared in full, being very large or an unreadable lambda"
        for name in objects
        if not objects[name]["is_whole"]
    ]
    saved_class, own_class = _saved(checkpoint).get("datamodule_class"), datamodule and type(datamodule).__qualname__
    if module.trainer.state.fn == "fit" and saved_class and own_class and saved_class != own_class:
        found.append(f"it was trained on a {saved_class}, not a {own_class}")
    return found


def _saved(checkpoint: dict[str, Any]) -> dict[str, Any]:
    saved: dict[str, Any] = loops_in(checkpoint).get("identity", {})
    return saved


def _differences(checkpoint: dict[str, Any], prefix: str, owner: HyperparametersMixin) -> list[str]:
    """A value fits if the saved run began with it, or had come to it."""
    # The first has checksums for the large values, as a saved identity may. The second has the values themselves.
    own, in_full = identity_of(owner), storable(owner.hparams)[0]
    stored = dict(checkpoint.get(f"{prefix}hparams_plain", checkpoint.get(f"{prefix}hyper_parameters", {})))
    left_out = checkpoint.get(f"{prefix}hparams_left_out", ())
    at_start = _saved(checkpoint).get(prefix, {name: own.get(name) for name in left_out} | stored)
    at_save = at_start | stored

    def fits(name: str) -> bool:
        value, began_with = in_full.get(name, own.get(name)), at_start.get(name)
        if name in left_out and name in own and is_same(began_with, name_of(owner.hparams[name])):
            return True  # Perhaps it is a config, of which an earlier release kept only the name.
        is_as_at_start = is_same(abridged(began_with), own.get(name)) or is_same(began_with, value)
        return is_as_at_start or is_same(at_save.get(name), value)

    unfit = [name for name in at_start | own if not fits(name)]
    return [found for name in unfit for found in _named(name, abridged(at_start.get(name)), own.get(name))]


def _named(path: str, saved: Any, own: Any) -> list[str]:
    """Names the keys that differ, and not the whole of a config."""
    if is_mapping(saved) and is_mapping(own) and saved.keys() == own.keys():
        keys = [key for key in own if not is_same(saved[key], own[key])]
        return [found for key in keys for found in _named(f"{path}.{key}", saved[key], own[key])]
    if is_mapping(saved) and is_mapping(own):
        return [f"{path}.{key} is {'new' if key in own else 'gone'}" for key in sorted(saved.keys() ^ own, key=str)]
    return [f"{path} was {saved!r} and is {own!r}"]


def _differences_in_objects(checkpoint: dict[str, Any], objects: dict[str, dict[str, Any]], kind: str) -> list[str]:
    saved_objects, found = _saved(checkpoint).get("objects", {}), []
    for name in filter(saved_objects.get, objects):
        saved, own = saved_objects[name][kind], objects[name][kind]
        is_whole = saved_objects[name]["is_whole"] and objects[name]["is_whole"]
        paths = [path for path in saved | own if is_whole or (path in saved and path in own)]
        found += [
            f"{path} was {saved.get(path, 'absent')} and is {own.get(path, 'absent')}"
            for path in paths
            if saved.get(path) != own.get(path)
        ]
    return found
