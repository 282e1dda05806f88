"""``fabric.save`` and ``fabric.load``: a dict of modules, optimizers, loaders and plain values."""

import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from torchere.accelerators import Accelerator
from torchere.checkpoint_format import load_weights, with_plain_keys
from torchere.errors import CheckpointError, ConfigurationError
from torchere.fabric.module import FabricModule
from torchere.fabric.training import Training
from torchere.internals.optimizers import mark_as_stepped
from torchere.optimization.managed import unwrapped
from torchere.plugins.io import mapped, safetensors_files
from torchere.plugins.io.base import Location
from torchere.trainer.checkpointing import rank_records
from torchere.trainer.checkpointing.paths import read_on_all_ranks
from torchere.trainer.checkpointing.saving import sharing_failure, without_numpy
from torchere.weight_loading import with_tied_names

_PLUGINS = "torchere_plugins"
"""The key for the loss scale and the training types' own state. It is there only if they have any."""

Filters = Mapping[str, Callable[[str, Any], bool]]


class Checkpoints:
    """``trainings`` is the Fabric's own list. ``in_use`` gives what stands for an object that it has set up."""

    def __init__(self, accelerator: Accelerator, trainings: list[Training], in_use: Callable[[Any], Any]) -> None:
        self._strategy, self._precision = accelerator.training_type_plugin, accelerator.precision_plugin
        self._trainings, self._in_use = trainings, in_use

    def _owner(self, value: Any) -> tuple[Any, Training | None]:
        """The object without Fabric's wrapper, and the training that holds it, if it is a module or an optimizer."""
        value = self._in_use(value)
        plain = value.module if type(value) is FabricModule else unwrapped(value)
        held = (each for each in self._trainings if any(plain is own for own in (each.module, *each.optimizers)))
        return plain, next(held, None)

    def save(self, path: Location, state: Mapping[str, Any], filters: Filters) -> None:
        for key in filters.keys() - state.keys():
            raise ConfigurationError(f"save has a filter for {key!r}, which the state lacks. It has: {list(state)}.")
        for key in state.keys() & {_PLUGINS, "shards"}:
            raise ConfigurationError(f"A checkpoint uses the key {key!r} itself. Give your entry another name.")
        checkpoint = {key: self._state_of(key, value) for key, value in state.items()}
        for key, keeps in filters.items():
            checkpoint[key] = {name: value for name, value in checkpoint[key].items() if keeps(name, value)}
        if plugins := self._state_of_plugins(state):
            checkpoint[_PLUGINS] = plugins
        with sharing_failure(self._strategy):
            self._strategy.save_checkpoint(without_numpy(checkpoint), os.fspath(path))
            self._strategy.checkpoint_io.teardown()  # The program has no later moment at which to wait for it.

    def _state_of(self, key: str, value: Any) -> Any:
        plain, training = self._owner(value)
        if training and isinstance(plain, nn.Module):
            return with_plain_keys(training.strategy.module_state())
        if training:
            return training.strategy.optimizer_state(plain)
        if isinstance(plain, DataLoader) and not hasattr(plain, "state_dict"):
            raise ConfigurationError(f"save cannot know where {key!r} stands. Pass it through setup_dataloaders first.")
        return plain.state_dict() if _is_stateful(plain) else plain

    def _state_of_plugins(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """It belongs to the optimizers, and is saved under their keys."""
        plugins: dict[str, Any] = {}
        for key, (plain, training) in zip(state, map(self._owner, state.values()), strict=True):
            if training and not isinstance(plain, nn.Module):
                own, strategy = training.strategy.state_dict(), training.strategy
                plugins[key] = {"precision": self._precision.state_dict()} if self._precision.state_dict() else {}
                if strategy.reduce_boolean_decision(bool(own), all=False):
                    plugins[key][type(strategy).__qualname__] = rank_records.of_all_ranks(strategy, own)
        return {key: saved for key, saved in plugins.items() if saved}

    def load(self, path: Location, state: dict[str, Any], strict: bool, weights_only: bool | None) -> dict[str, Any]:
        checkpoint = read_on_all_ranks(self._strategy, os.fspath(path), weights_only)
        plugins = checkpoint.pop(_PLUGINS, {})
        if strict and (missing := [key for key in state if key not in checkpoint]):
            raise MissingEntry(
                f"{path} has no {missing[0]!r}. It has: {list(checkpoint)}. To load only those, pass strict=False."
            )
        for key in [key for key in state if key in checkpoint]:
            if _is_stateful(plain := self._owner(state[key])[0]):
                self._load_into(plain, checkpoint, key, path, strict, plugins.get(key, {}))
            else:
                state[key] = checkpoint[key]
            dict.pop(checkpoint, key)
        remainder = dict(checkpoint)
        self._strategy.barrier()
        return remainder

    def load_raw(self, path: Location, target: Any, strict: bool, weights_only: bool | None) -> None:
        plain = self._owner(target)[0]
        if safetensors_files.is_safetensors(path):
            saved = with_tied_names(plain, safetensors_files.stand_ins(path))
        else:
            saved = OrderedDict(dict.items(read_on_all_ranks(self._strategy, os.fspath(path), weights_only)))
        self._load_into(plain, mapped.LazyCheckpoint(raw=saved), "raw", path, strict, {})

    def _load_into(
        self, target: Any, checkpoint: dict[str, Any], key: str, path: Location, strict: bool, plugins: dict[str, Any]
    ) -> None:
        training = self._owner(target)[1]
        if isinstance(target, nn.Module):
            load = training.strategy.load_module_state if training else target.load_state_dict
            with training.loading_weights() if training else nullcontext():
                load_weights(
                    target, mapped.borrow(checkpoint, key), partial(load, strict=strict), path, "pass strict=False"
                )
        elif training:
            strategy = training.strategy
            strategy.load_optimizer_state(target, mapped.entry_for(strategy.load_optimizer_state, checkpoint, key))
            mark_as_stepped(target)
            if "precision" in plugins:
                self._precision.load_state_dict(plugins["precision"])
            if of_ranks := plugins.get(type(strategy).__qualname__):
                rank = strategy.global_rank if len(of_ranks) == strategy.world_size else 0
                strategy.load_state_dict(rank_records.take(of_ranks, rank))
        else:
            target.load_state_dict(checkpoint[key])


class MissingEntry(CheckpointError, KeyError):
    """Lightning's users catch a KeyError."""


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)
