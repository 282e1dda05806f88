"""Attributes that Lightning's classes have, and that torchere's get under the alias."""

import math
import weakref
from collections.abc import Sized
from typing import Any

from torchere.accelerators import Accelerator
from torchere.alias import fsdp
from torchere.alias.enums import RunningStage, TrainerFn, TrainerStatus, WriteInterval
from torchere.callbacks import BasePredictionWriter
from torchere.computed import computed
from torchere.data import CombinedLoader
from torchere.data.loaders import length_of
from torchere.datamodule import DataModule
from torchere.hooks import DataHooks
from torchere.module import Module
from torchere.optimization import optimizers
from torchere.plugins import MixedPrecision, PrecisionPlugin
from torchere.plugins.precision import TruePrecisionPlugin
from torchere.strategies import DistributedStrategy, TrainingTypePlugin
from torchere.trainer import Trainer
from torchere.trainer.state import PREDICT, TEST, VALIDATE, Stage, TrainerState

_accelerators: weakref.WeakValueDictionary[int, Accelerator] = weakref.WeakValueDictionary()
"""By the ``id`` of their training type, which in torchere does not know its accelerator."""

_STATE_ENUMS = {"fn": TrainerFn, "stage": RunningStage, "status": TrainerStatus}


def _checkpoint_keys(prefix: str) -> dict[str, str]:
    keys = {"KEY": "hyper_parameters", "NAME": "hparams_name", "TYPE": "hparams_type"}
    return {f"CHECKPOINT_HYPER_PARAMS_{name}": prefix + key for name, key in keys.items()}


def _set_as_enum(state: TrainerState, name: str, value: Any) -> None:
    vars(state)[name] = _STATE_ENUMS[name](value) if name in _STATE_ENUMS and value is not None else value


def note_accelerator(trainer: Trainer) -> None:
    _accelerators[id(trainer.strategy)] = trainer.accelerator


def _accelerator_of(strategy: TrainingTypePlugin) -> Accelerator | None:
    module = getattr(strategy, "module", None)
    if isinstance(module, Module) and module._trainer is not None:  # In a spawned rank, both are copies.
        return module.trainer.accelerator
    found = _accelerators.get(id(strategy))
    return found if found and found.training_type_plugin is strategy else None


def _setup_optimizers(strategy: TrainingTypePlugin, trainer: Trainer) -> None:
    """Callbacks call this to have ``configure_optimizers`` build new ones in the middle of a fit."""
    module = trainer.lightning_module
    built = optimizers.parse(module.configure_optimizers(), module.automatic_optimization)
    trainer.optimizers, trainer.lr_scheduler_configs = built


def _describe_data(datamodule: DataModule) -> str:
    """The sizes of the datasets behind each loader hook that can be called yet."""
    lines = []
    for title, stage in {"Train": "train", "Validation": "val", "Test": "test", "Predict": "predict"}.items():
        try:
            loaders = getattr(datamodule, f"{stage}_dataloader")()
        except Exception:  # Before ``setup``, each data module fails in a way of its own.
            loaders = None
        parts = [] if loaders is None else loaders if isinstance(loaders, (list, tuple)) else [loaders]
        datasets = [getattr(part, "dataset", part) for part in parts]
        sizes = [f"size={len(each) if isinstance(each, Sized) else 'NA'}" for each in datasets]
        numbered = sizes if len(sizes) < 2 else [f"{number}. {size}" for number, size in enumerate(sizes, 1)]
        lines.append(f"{{{title} dataloader: {' ; '.join(numbered) or None}}}")
    return "\n".join(lines)


def _batches_of_each_loader(stage: Stage) -> property:
    """Lightning lists the parts of a ``CombinedLoader`` too, although they are read in one pass."""

    def counts(trainer: Trainer) -> list[float]:
        passes, given = trainer._rounds(stage), trainer._loaders(stage)
        if not passes or not isinstance(given, CombinedLoader) or given.mode == "sequential":
            return passes
        lengths = (length_of(part) for part in given.flattened)
        limit, ranks = getattr(trainer, f"limit_{stage.short}_batches"), trainer.strategy.data_parallel_size
        own = [math.inf if length is None else math.ceil(length / ranks) for length in lengths]
        return own if isinstance(limit, float) and limit == 1 else [min(count, passes[0]) for count in own]

    return property(counts)


def _sanity_batches(trainer: Trainer) -> list[float]:
    limit = math.inf if trainer.num_sanity_val_steps < 0 else trainer.num_sanity_val_steps
    return [min(count, limit) for count in trainer.num_val_batches] if trainer.state.fn == "fit" else []


_ADDED: dict[type, dict[str, Any]] = {
    Trainer: {f"num_{stage.short}_batches": _batches_of_each_loader(stage) for stage in (VALIDATE, TEST, PREDICT)}
    | {"num_sanity_val_batches": property(_sanity_batches)},
    TrainerState: {
        "__setattr__": _set_as_enum,
        "stopped": property(lambda state: state.status in ("finished", "interrupted")),
    },
    DataHooks: {"allow_zero_length_dataloader_with_multiple_devices": False},
    Module: _checkpoint_keys(""),
    DataModule: _checkpoint_keys("datamodule_") | {"__str__": _describe_data},
    Accelerator: {"name": classmethod(lambda cls: cls.accelerator_name)},
    TrainingTypePlugin: {
        "accelerator": computed(_accelerator_of),
        "precision_plugin": computed(lambda strategy: getattr(_accelerator_of(strategy), "precision_plugin", None)),
        "lightning_module": property(lambda strategy: getattr(strategy, "module", None)),
        "lightning_module_state_dict": lambda strategy: strategy.module_state(),
        "setup_optimizers": _setup_optimizers,
        "restore_checkpoint_after_setup": False,
        "launcher": None,
    },
    DistributedStrategy: {
        "num_processes": computed(lambda strategy: len(strategy.devices)),
        "num_nodes": computed(lambda strategy: strategy.cluster_environment.num_nodes() or 1),
        "distributed_sampler_kwargs": computed(
            lambda strategy: {"num_replicas": strategy.data_parallel_size, "rank": strategy.data_parallel_rank}
        ),
    },
    PrecisionPlugin: {
        "tensor_init_context": lambda plugin: plugin.module_init_context(),
        "mixed_precision_config": computed(lambda plugin: fsdp.mixed_precision_of(plugin.dtype)),
    },
    TruePrecisionPlugin: {"module_init_context": TruePrecisionPlugin.forward_context},
    MixedPrecision: {"autocast_context_manager": MixedPrecision.forward_context},
    BasePredictionWriter: {
        "interval": property(
            lambda writer: WriteInterval(writer.write_interval),
            lambda writer, interval: setattr(writer, "write_interval", interval),
        )
    },
}


def add_to_classes() -> None:
    for cls, attributes in _ADDED.items():
        for name, value in attributes.items():
            setattr(cls, name, value)
