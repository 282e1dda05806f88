"""What Lightning has, or had, and torchere does not, each with what to use instead. None is silently ignored."""

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from torchere.errors import ConfigurationError

_AT_EPOCH_END = "Keep the outputs in a list, and use them in on_{}_epoch_end."

TRAINER_ARGUMENTS = {
    "gpus": 'Use accelerator="cuda", devices=...',
    "tpu_cores": 'Use accelerator="tpu", devices=...',
    "ipus": "There is no accelerator for IPUs.",
    "num_processes": 'Use accelerator="cpu", devices=...',
    "auto_select_gpus": "Name the GPUs, with devices=[...].",
    "replace_sampler_ddp": "Use use_distributed_sampler.",
    "resume_from_checkpoint": "Use fit(ckpt_path=...).",
    "checkpoint_callback": "Use enable_checkpointing.",
    "progress_bar_refresh_rate": "Use callbacks=[ProgressBar(refresh_interval=...)].",
    "weights_summary": "Use callbacks=[ModelSummary(max_depth=...)].",
    "track_grad_norm": "Log torchere.utilities.grad_norm(self, 2) in on_before_optimizer_step.",
    "multiple_trainloader_mode": "Pass a CombinedLoader(loaders, mode).",
    "move_metrics_to_cpu": "Leave it out: only running totals stay on the device.",
    "auto_lr_find": "Call torchere.tuner.Tuner(trainer).lr_find(model).",
    "auto_scale_batch_size": "Call torchere.tuner.Tuner(trainer).scale_batch_size(model).",
}

HOOKS = {
    "training_epoch_end": _AT_EPOCH_END.format("train"),
    "validation_epoch_end": _AT_EPOCH_END.format("validation"),
    "test_epoch_end": _AT_EPOCH_END.format("test"),
    "on_epoch_start": "Use on_train_epoch_start or on_validation_epoch_start.",
    "on_epoch_end": "Use on_train_epoch_end or on_validation_epoch_end.",
    "on_batch_start": "Use on_train_batch_start.",
    "on_batch_end": "Use on_train_batch_end.",
    "on_init_start": "Use setup.",
    "on_init_end": "Use setup.",
    "on_pretrain_routine_start": "Use on_fit_start.",
    "on_pretrain_routine_end": "Use on_fit_start.",
    "on_post_move_to_device": "Use on_fit_start. Tied weights stay tied by themselves.",
    "on_keyboard_interrupt": "Use a callback's on_exception.",
    "on_hpc_save": "Use on_save_checkpoint.",
    "on_hpc_load": "Use on_load_checkpoint.",
    "configure_sharded_model": "Use configure_model.",
    "get_progress_bar_dict": "Override get_metrics of ProgressBar.",
    "tbptt_split_batch": "Split the batch in training_step, with manual optimisation.",
}

LOGGERS = dict.fromkeys(
    ("CometLogger", "LitLogger", "NeptuneLogger"),
    "Without `torchere run`, pass Lightning's own to the Trainer. Otherwise subclass torchere.loggers.Logger.",
)

OTHER_CLASSES = {
    "BitsandbytesPrecision": "Subclass PrecisionPlugin.",
    "TransformerEnginePrecision": 'Use precision="fp8".',
    "convert_zero_checkpoint_to_fp32_state_dict": "Checkpoints of every strategy load as they are.",
    "EvaluationLoop": "Use the hooks of validation and test.",
}

PIPELINES = 'Use strategy="fsdp", or split the layers with ModelParallelStrategy.'

PLUGIN_NAMES = {
    **dict.fromkeys(("pipeline", "pipeline_parallel", "pp", "rpc_sequential"), ("pipeline parallelism", PIPELINES)),
    "xla_fsdp": ("sharding over XLA's devices, or XLA on several hosts", 'Use strategy="xla" on one host.'),
    "deepspeed_stage_3_offload_nvme": ("offloading to NVMe", 'Use strategy="deepspeed_stage_3_offload".'),
    **dict.fromkeys(
        ("transformer-engine", "transformer-engine-float16"), ("Transformer Engine", 'Use precision="fp8".')
    ),
}
"""What each stands for, and what to use instead."""


def refuse(what: str, instead: str) -> NoReturn:
    raise ConfigurationError(f"torchere does not support {what}. {instead}")


def refuse_trainer_arguments(given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name in TRAINER_ARGUMENTS:
            refuse(f"Trainer({name}=...)", TRAINER_ARGUMENTS[name])
        nearest = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(known), n=1))
        raise TypeError(f"Trainer has no argument {name!r}.{nearest}")


def refuse_hooks(owner: Any) -> None:
    for name in (name for name in HOOKS if callable(getattr(type(owner), name, None))):
        raise ConfigurationError(f"{type(owner).__name__}.{name} would never be called. {HOOKS[name]}")


def explaining(missing: Mapping[str, str], package: str) -> Callable[[str], NoReturn]:
    """A ``__getattr__`` for a package."""

    def explain(name: str) -> NoReturn:
        if name in missing:
            raise ImportError(f"torchere has no {name}. {missing[name]}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return explain
