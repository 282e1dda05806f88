"""From the keywords of Lightning's ``DeepSpeedStrategy`` to a configuration."""

from typing import Any

from torchere import argument_checks as check

ZERO_OPTIONS = (
    *("contiguous_gradients", "overlap_comm", "allgather_partitions", "reduce_scatter"),
    *("allgather_bucket_size", "reduce_bucket_size", "sub_group_size"),
)
"""Keywords that go into the section ``"zero_optimization"`` as they are."""

CHECKPOINTING_OPTIONS = (
    *("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization"),
    "synchronize_checkpoint_boundary",
)
"""The same for ``"activation_checkpointing"``, which serves a model that calls DeepSpeed's own checkpointing."""

WITHOUT_EFFECT = ("zero_allow_untested_optimizer", "logging_batch_size_per_gpu", "load_full_weights", "logging_level")
"""Any optimizer is tried, checkpoints always hold the full weights, and DeepSpeed logs only its errors."""

DEVICE_OPTIONS = ("offload_optimizer_device", "offload_params_device", "remote_device")

ALL_OPTIONS = (*ZERO_OPTIONS, *CHECKPOINTING_OPTIONS, *WITHOUT_EFFECT, *DEVICE_OPTIONS, "pin_memory")


def config_from(
    owner: object, stage: int, offload_optimizer: bool, offload_parameters: bool, options: dict[str, Any]
) -> dict[str, Any]:
    zero = {"stage": check.choice(owner, "stage", stage, (1, 2, 3))} | _taken(options, ZERO_OPTIONS)
    for name, device in _taken(options, DEVICE_OPTIONS).items():
        check.choice(owner, name, device, ("cpu", None))
    offload = {"device": "cpu", "pin_memory": check.flag(owner, "pin_memory", options.get("pin_memory", False))}
    if check.flag(owner, "offload_optimizer", offload_optimizer):
        zero["offload_optimizer"] = offload
    if check.flag(owner, "offload_parameters", offload_parameters):
        if stage != 3:
            check.reject(owner, "offload_parameters", True, "only stage=3 partitions the parameters.")
        zero["offload_param"] = offload
    return {"zero_optimization": zero, "activation_checkpointing": _taken(options, CHECKPOINTING_OPTIONS)}


def _taken(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
