"""Lightning's ``FSDPStrategy`` takes the arguments of torch's first FSDP. These are their counterparts in FSDP2."""

from typing import Any

import torch

from torchere.errors import ConfigurationError
from torchere.unsupported import refuse

_RESHARDS = {"FULL_SHARD": True, "SHARD_GRAD_OP": False, "HYBRID_SHARD": True}
_INSTEAD = {"NO_SHARD": 'Use strategy="ddp".'}

_ALWAYS_SO = ("use_orig_params", "limit_all_gathers", "sync_module_states")
"""FSDP2, as torchere sets it up, behaves as if each were True. False only changed speed, or left ranks to differ."""


def translated(given: dict[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in given.items() if name not in _ALWAYS_SO}
    options = dict(arguments.pop("shard_options", None) or {})
    if (sharding := arguments.pop("sharding_strategy", None)) is not None:
        name = str(getattr(sharding, "name", sharding)).upper()
        if name not in _RESHARDS:
            refuse(f"FSDPStrategy(sharding_strategy={name!r})", _INSTEAD.get(name, f"Choose {' or '.join(_RESHARDS)}."))
        options["reshard_after_forward"] = _RESHARDS[name]
        arguments |= {"shard_group_size": "node"} if name == "HYBRID_SHARD" else {}
    if (mesh := arguments.pop("device_mesh", None)) is not None:
        *_, arguments["shard_group_size"] = getattr(mesh, "shape", mesh)
    if (precision := arguments.pop("mixed_precision", None)) is not None:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        options["mp_policy"] = MixedPrecisionPolicy(precision.param_dtype, precision.reduce_dtype)
    if (classes := arguments.pop("activation_checkpointing", None)) is not None:
        if arguments.get("activation_checkpointing_policy") is not None:
            raise ConfigurationError("Pass activation_checkpointing_policy or activation_checkpointing, not both.")
        arguments["activation_checkpointing_policy"] = classes
    return arguments | {"shard_options": options}


def mixed_precision_of(dtype: torch.dtype) -> Any:
    """What ``FSDPStrategy(mixed_precision=...)`` takes, for gathering and averaging in this dtype."""
    from torch.distributed.fsdp import MixedPrecision

    return MixedPrecision(param_dtype=dtype, reduce_dtype=dtype, buffer_dtype=dtype)
