"""What a kind of device can do, asked through ``torch.accelerator`` so that the answer holds for any GPU.

Nothing here but ``make_current`` starts the driver, after which a process could no longer fork ranks.
"""

from functools import cache

import torch

from torchere.errors import ConfigurationError


@cache
def has_streams(device_type: str) -> bool:
    """Whether work on such devices is queued on streams, as on CUDA and XPU. The CPU, MPS and XLA have none."""
    built_for = torch.accelerator.current_accelerator()
    return (
        built_for is not None
        and built_for.type == device_type
        and hasattr(torch.get_device_module(built_for), "Stream")
    )


def is_started(device_type: str | None = None) -> bool:
    """Whether this process has used a device with streams: one of this type, or by default of any."""
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or not has_streams(device_type or built_for.type):
        return False
    return bool(torch.get_device_module(built_for).is_initialized())


def make_current(device: torch.device) -> None:
    """Make ``device`` the one that this thread's kernels, pinned memory and collectives use by default."""
    if not has_streams(device.type):
        return
    try:
        torch.accelerator.set_device_index(device)
    except RuntimeError as error:
        if "forked subprocess" not in str(error):
            raise
        raise ConfigurationError(  # torch's own advice is to spawn, which a notebook cannot.
            f"This process was forked from one that had already started {device.type}, so it cannot use {device}. "
            f"Any backward pass does that, and so does torch.{device.type}.is_available() before torchere is imported. "
            'Restart the notebook and import torchere first, or run a script with strategy="ddp".'
        ) from None
