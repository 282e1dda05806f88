"""A DeepSpeed configuration: reading it, comparing it with the Trainer's settings, and completing it for the engine."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from torchere.batches.nesting import whole_shape
from torchere.configs import to_builtin
from torchere.errors import ConfigurationError
from torchere.strategies.base import UpdateSettings
from torchere.unsupported import PIPELINES

_FOLLOWED_BY_TORCHERE = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("fp16", "bf16", "bfloat16", "optimizer"),
)
_PASSED_ON = (
    *("zero_optimization", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "communication_data_type"),
    *("prescale_gradients", "gradient_predivide_factor", "activation_checkpointing", "aio", "comms_logger"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
)
_INSTEAD = {
    "scheduler": "Return a scheduler from configure_optimizers.",
    "pipeline": f"There is no pipeline parallelism. {PIPELINES}",
    "tensor_parallel": "Use ModelParallelStrategy.",
    **dict.fromkeys(("amp", "torch_autocast", "data_types"), "Choose the Trainer's precision."),
    **dict.fromkeys(("tensorboard", "wandb", "csv_monitor", "comet"), "Give the Trainer a logger."),
}
_LOSSY_OR_ELSEWHERE = (
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients", "zenflow", "reflow"),
    *("cpu_offload", "cpu_offload_param"),
)
_GROUP_SIZES = ("mics_shard_size", "zero_hpz_partition_size")
_PRECISIONS = {"fp16": ("16-mixed", "16-true"), "bf16": ("bf16-mixed", "bf16-true", "fp8")}
_BUFFERS = {
    "reduce_bucket_size": 200_000_000,
    "stage3_prefetch_bucket_size": 50_000_000,
    "stage3_max_reuse_distance": 1_000_000_000,
    "stage3_max_live_parameters": 1_000_000_000,
}
"""The usual sizes, in elements. They would hold all of a smaller model, so by default each is a fraction of that."""
_FRACTION = 32


class Config:
    """``values`` is without those that are ``"auto"``. ``name`` is what errors call it."""

    def __init__(self, given: Any, name: str = "the DeepSpeed config") -> None:
        is_file = isinstance(given, (str, os.PathLike))
        self.name = os.fspath(given) if is_file else name
        values = _read(Path(given).expanduser()) if is_file else to_builtin(given)
        if not isinstance(values, Mapping):
            raise ConfigurationError(f"{self.name} is a {type(values).__name__}. Give a JSON object, or its path.")
        self.values: dict[str, Any] = _without_auto(values)
        self._check_keys()

    @property
    def stage(self) -> int:
        return int(self.values["zero_optimization"]["stage"])

    def _section(self, name: str) -> dict[str, Any]:
        section = self.values.get(name, {})
        if not isinstance(section, dict):
            self._refuse(name, section, "which is no JSON object. Write its settings in braces.")
        return section

    def _refuse(self, key: str, value: Any, rest: str) -> NoReturn:
        raise ConfigurationError(f'{self.name} has "{key}": {json.dumps(value, default=str)}, {rest}')

    def _check_keys(self) -> None:
        for key, value in self.values.items():
            is_off = not value or (isinstance(value, dict) and value.get("enabled") is False)
            if key not in (*_FOLLOWED_BY_TORCHERE, *_PASSED_ON) and not is_off:
                self._refuse(key, value, f"which torchere does not support. {_INSTEAD.get(key, 'Leave it out.')}")
            if key.startswith(("train_", "gradient_")):
                self._check_number(key, value)
        for name in ("fp16", "bf16", "bfloat16"):
            if self._section(name).get("enabled") not in (True, False, None):
                self._refuse(name, self.values[name], 'but "enabled" takes true or false, without quotes, or "auto".')
        self._check_zero_keys()

    def _check_number(self, key: str, value: Any) -> None:
        if type(value) not in (int, float) or (value < 0 and key != "mics_shard_size"):  # There, -1 means none.
            self._refuse(key, value, 'but it takes a number from 0 up, without quotes, or "auto".')

    def _check_zero_keys(self) -> None:
        """DeepSpeed itself checks those that torchere only passes on."""
        zero = self._section("zero_optimization")
        if zero.get("stage") not in (1, 2, 3):
            self._refuse(
                "zero_optimization", zero, 'but its "stage" must be 1, 2 or 3. For stage 0, use strategy="ddp".'
            )
        for key, value in zero.items():
            if key in (*_BUFFERS, *_GROUP_SIZES):
                self._check_number(key, value)
            is_partial = isinstance(value, dict) and (value.get("device") == "nvme" or value.get("ratio", 1) != 1)
            is_hierarchical = key in _GROUP_SIZES and value > 1
            if is_partial or is_hierarchical or (value and key in _LOSSY_OR_ELSEWHERE):
                instead = 'Use strategy="hsdp".' if is_hierarchical else 'It can offload whole, with "device": "cpu".'
                self._refuse(key, value, f"which torchere does not support. {instead}")

    # Against the Trainer

    def check_settings(self, settings: UpdateSettings, ranks: int) -> None:
        for key, section in (("fp16", "fp16"), ("bf16", "bf16"), ("bf16", "bfloat16")):
            enabled = self._section(section).get("enabled")
            if enabled is not None and bool(enabled) != (settings.precision in _PRECISIONS[key]):
                self._contradiction(section, {"enabled": enabled}, "precision", settings.precision)
        limit, algorithm = settings.gradient_clip_val, settings.gradient_clip_algorithm
        if limit is not None and self.values.get("gradient_clipping", limit) != limit:
            self._contradiction("gradient_clipping", self.values["gradient_clipping"], "gradient_clip_val", limit)
        if self.clipping and algorithm == "value":
            self._contradiction("gradient_clipping", self.clipping, "gradient_clip_algorithm", algorithm)
        rounds = settings.accumulate_grad_batches
        if rounds and (own := self.values.get("gradient_accumulation_steps", rounds)) != rounds:
            self._contradiction("gradient_accumulation_steps", own, "accumulate_grad_batches", rounds)
        size = self.values.get("train_micro_batch_size_per_gpu", settings.batch_size)
        if settings.batch_size not in (None, size):
            self._contradiction("train_micro_batch_size_per_gpu", size, "a loader of batch_size", settings.batch_size)
        if size and rounds and (own := self.values.get("train_batch_size")) not in (None, size * rounds * ranks):
            setting = f"{ranks} ranks at batch_size={size} and accumulate_grad_batches"
            self._contradiction("train_batch_size", own, setting, rounds)

    def _contradiction(self, key: str, value: Any, setting: str, other: Any) -> NoReturn:
        self._refuse(key, value, f'but the Trainer has {setting}={other!r}. Make them agree, or write "auto" there.')

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """The module's is the one that is used, so one in the file may only describe it."""
        section, own = self._section("optimizer"), type(optimizer).__name__
        if "type" in section and not own.lower().endswith(str(section["type"]).lower()):
            self._refuse("optimizer", section, f"but configure_optimizers returns {own}. Leave the section out.")
        for key, value in section.get("params", {}).items():
            if key in optimizer.defaults and json.loads(json.dumps(optimizer.defaults[key], default=float)) != value:
                theirs = f"{own}({key}={optimizer.defaults[key]!r})"
                self._refuse(
                    key, value, f"but configure_optimizers returns {theirs}. Make them agree, or leave it out."
                )

    @property
    def clipping(self) -> float:
        return float(self.values.get("gradient_clipping", 0))

    # For the engine

    def for_engine(self, dtype: torch.dtype, module: nn.Module) -> dict[str, Any]:
        """torchere weighs, scales and clips the gradients itself, so the engine is told to do none of that."""
        values = {key: copy.deepcopy(value) for key, value in self.values.items() if key in _PASSED_ON}
        zero, elements = values["zero_optimization"], sum(whole_shape(p).numel() for p in module.parameters())
        for key, usual in _BUFFERS.items():
            zero[key] = int(zero.get(key, min(usual, 1 + elements // _FRACTION)))
        zero["reduce_bucket_size"] = min(zero["reduce_bucket_size"], 1 + elements)  # It is allocated whole.
        zero |= {
            "round_robin_gradients": False,  # It reorders the shares.
            "memory_efficient_linear": False,  # It replaces torch's function for the whole process.
            "ignore_unused_parameters": True,
            **({"overlap_comm": False} if self.stage == 1 else {}),
        }
        return values | {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 0.0,
            "fp16": {"enabled": dtype is torch.float16, "loss_scale": 1},
            "bf16": {"enabled": dtype is torch.bfloat16},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ConfigurationError(f"Could not read the DeepSpeed config {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ConfigurationError(f"The DeepSpeed config {path} is no valid JSON: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f'"{repeated[0]}" is given twice')
    return dict(pairs)


def _without_auto(values: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in values.items() if value not in ("auto", None)}
    return {key: _without_auto(value) if isinstance(value, Mapping) else value for key, value in given.items()}
