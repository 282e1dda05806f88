"""Lightning's accelerator connector, which libraries build to learn what a Trainer would choose."""

from typing import Any

from torchere.accelerators.selection import Devices, select
from torchere.plugins.environments import detect_environment


class AcceleratorChoice:
    """What a Trainer would make of ``accelerator`` and ``devices``: a name, and a count or a list of indices."""

    _accelerator_flag: str
    _devices_flag: Devices

    def __init__(self, devices: Devices = "auto", accelerator: Any = "auto") -> None:
        chosen, _ = select(accelerator, "auto", None, detect_environment(), devices, None)
        found = chosen.training_type_plugin.devices
        automatic = len(found) if found[0].index is None else [device.index for device in found]
        self._accelerator_flag = chosen.accelerator_name
        self._devices_flag = automatic if devices == "auto" else devices
