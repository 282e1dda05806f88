"""Checking the keywords for DistributedDataParallel, which itself is built only once the ranks have started."""

import inspect
from difflib import get_close_matches
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torchere import argument_checks as check
from torchere.errors import ConfigurationError

# DDP would apply these around a forward pass, which does not go through it here.
_NOT_SERVED = {
    "mixed_precision": "Use Trainer(precision=...).",
    "device_ids": "Use Trainer(devices=...).",
    "output_device": "Use Trainer(devices=...).",
    "process_group": "Updates are weighed over all ranks, so gradients are averaged over all of them.",
    "device_mesh": "Updates are weighed over all ranks, so gradients are averaged over all of them.",
    "module": "The Trainer passes it.",
}
_FLAGS_THAT_MAY_BE_NONE = ("broadcast_buffers", "forward_sync_buffers")


def checked_options(owner: object, options: dict[str, Any]) -> dict[str, Any]:
    known, checked = inspect.signature(DistributedDataParallel).parameters, dict(options)
    for name, value in options.items():
        if name in _NOT_SERVED or name not in known:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, n=1))
            advice = _NOT_SERVED.get(name, f"It is no keyword of DistributedDataParallel either.{hint}")
            raise ConfigurationError(f"{type(owner).__name__} does not take {name}. {advice}")
        if isinstance(known[name].default, bool) or name in _FLAGS_THAT_MAY_BE_NONE:
            checked[name] = check.flag(owner, name, value, optional=name in _FLAGS_THAT_MAY_BE_NONE)
    if "bucket_cap_mb" in options:
        checked["bucket_cap_mb"] = check.real_number(owner, "bucket_cap_mb", options["bucket_cap_mb"], 0, optional=True)
    if (options.get("delay_all_reduce_named_params") is None) != (options.get("param_to_hook_all_reduce") is None):
        raise ConfigurationError("delay_all_reduce_named_params and param_to_hook_all_reduce need each other.")
    return checked
