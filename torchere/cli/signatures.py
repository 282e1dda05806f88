"""Where a config needs other arguments of a built-in class than jsonargparse reads from its signature."""

import inspect
import logging
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch.nn.parallel import DistributedDataParallel

from torchere.callbacks import Callback
from torchere.cli.class_paths import built_in_classes
from torchere.cli.requirement import ArgumentParser
from torchere.plugins import CheckpointIO, PrecisionPlugin
from torchere.plugins.environments import ClusterEnvironment
from torchere.strategies.deepspeed.arguments import CHECKPOINTING_OPTIONS
from torchere.trainer import Trainer

_Plugin = PrecisionPlugin | ClusterEnvironment | CheckpointIO
_PruningMethod = Literal["l1_unstructured", "random_unstructured", "ln_structured", "random_structured"]
_Batches = int | float | None  # As a float, 1 batch would become 1.0, which is all of them.

_TYPES: dict[str, dict[str, Any]] = {
    "Trainer": {
        **{f"limit_{stage}_batches": _Batches for stage in ("train", "val", "test", "predict")},
        "overfit_batches": int | float,
        "val_check_interval": int | float | str | timedelta | dict[str, int] | None,
        "max_time": str | timedelta | dict[str, int | float] | None,
        "plugins": _Plugin | list[_Plugin] | None,
        "default_root_dir": str | Path | None,
        "model_registry": str | None,
    },
    "ModelCheckpoint": {"save_last": bool | Literal["link"] | None},
    "ModelPruning": {"pruning_fn": _PruningMethod | Callable[..., Any]},  # A callable would not be saved as its name.
    "PyTorchProfiler": {"sort_by_key": str | None},
    "FSDPStrategy": {"cpu_offload": bool | None},
    "DeepSpeedStrategy": {"config": dict[str, Any] | str | None, "stage": int | None},
}

_REFUSED = {"ModelParallelStrategy": ("shard_group_size", "state_dict_type")}
"""Arguments of a base class that a class does not pass on. jsonargparse would give it their defaults."""


class Extra(NamedTuple):
    """An argument that Lightning writes into every config. At its default, it is not passed to the class."""

    default: Any = None
    type: Any = Any


def _extras(unset: str = "", texts: str = "", **defaults: Any) -> dict[str, Extra]:
    return (
        dict.fromkeys(unset.split(), Extra())
        | dict.fromkeys(texts.split(), Extra(None, str | None))
        | {name: Extra(value, Any if value is None else type(value) | None) for name, value in defaults.items()}
    )


_OF_TORCHS_DDP = {
    name: parameter.default
    for name, parameter in inspect.signature(DistributedDataParallel).parameters.items()
    if name not in ("module", "device_ids")
}

_EXTRAS: dict[str, dict[str, Extra]] = {
    "LambdaCallback": {name: Extra(None, Callable | None) for name in vars(Callback) if name.startswith("on_")},
    "WeightAveraging": _extras("avg_fn multi_avg_fn"),
    "TensorBoardLogger": _extras("purge_step", comment="", max_queue=10, flush_secs=120, filename_suffix=""),
    "WandbLogger": _extras(
        """tags config config_exclude_keys config_include_keys allow_val_change force reinit resume save_code
        tensorboard sync_tensorboard monitor_gym settings""",
        texts="entity notes group job_type mode resume_from fork_from",
    ),
    "PyTorchProfiler": _extras(
        "sort_by_key table_kwargs",
        group_by_input_shapes=False,
        emit_nvtx=False,
        record_module_names=True,
        record_shapes=False,
    ),
    "Strategy": _extras("accelerator precision_plugin"),
    "DDPStrategy": _extras("model_averaging_period", **_OF_TORCHS_DDP),
    "FSDPStrategy": _extras(
        "cpu_offload mixed_precision activation_checkpointing device_mesh", sharding_strategy="FULL_SHARD"
    ),
    "DeepSpeedStrategy": {
        **_extras("remote_device", zero_optimization=True, stage=2, pin_memory=False, load_full_weights=False),
        **_extras(offload_params_device="cpu", offload_optimizer_device="cpu", nvme_path="/local_nvme"),
        **_extras(params_buffer_count=5, params_buffer_size=10**8, max_in_cpu=10**9, optimizer_buffer_count=4),
        **_extras(block_size=2**20, queue_depth=8, single_submit=False, overlap_events=True, thread_count=1),
        **_extras(contiguous_gradients=True, overlap_comm=True, allgather_partitions=True, reduce_scatter=True),
        **_extras(allgather_bucket_size=2 * 10**8, reduce_bucket_size=2 * 10**8, sub_group_size=10**12),
        **_extras(loss_scale=0.0, initial_scale_power=16, loss_scale_window=1000, hysteresis=2, min_loss_scale=1),
        **dict.fromkeys(CHECKPOINTING_OPTIONS, Extra(False, bool)),
        **_extras(zero_allow_untested_optimizer=True, logging_level=logging.WARNING),
        "logging_batch_size_per_gpu": Extra("auto", int | str),
    },
    "XLAStrategy": _extras(debug=False, sync_module_states=True),
}


def _built_in_bases(cls: type) -> dict[str, type]:
    known = built_in_classes() | {"Trainer": Trainer}
    return {name: base for name, base in known.items() if base in getattr(cls, "__mro__", ())}


@cache
def argument_names(cls: type) -> frozenset[str]:
    """Those that jsonargparse finds, which follows ``**kwargs`` to where they are passed."""
    return frozenset(ArgumentParser().add_class_arguments(cls, fail_untyped=False))


def _declarer(cls: type, argument: str) -> type | None:
    for base in cls.__mro__:
        constructors = (getattr(base, method) for method in ("__new__", "__init__") if method in vars(base))
        if any(argument in inspect.signature(constructor).parameters for constructor in constructors):
            return base
    return None


def retyped_parameters(cls: type) -> list[inspect.Parameter]:
    """A subclass that declares one of these arguments anew keeps its own type."""
    return [
        inspect.signature(base).parameters[argument].replace(annotation=kind, kind=inspect.Parameter.KEYWORD_ONLY)
        for name, base in _built_in_bases(cls).items()
        for argument, kind in _TYPES.get(name, {}).items()
        if _declarer(cls, argument) is base and (cls is base or argument in argument_names(cls))
    ]


def function_with(parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """Something from which jsonargparse reads these parameters."""

    def function() -> None: ...

    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


def extras_of(cls: type) -> dict[str, Extra]:
    return {argument: extra for name in _built_in_bases(cls) for argument, extra in _EXTRAS.get(name, {}).items()}


def refused_by(cls: type) -> set[str]:
    return {argument for name in _built_in_bases(cls) for argument in _REFUSED.get(name, ())}
