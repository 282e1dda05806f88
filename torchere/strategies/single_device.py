"""One process, one device."""

import torch

from torchere.errors import ConfigurationError
from torchere.plugins.device_argument import checked_device
from torchere.plugins.io import CheckpointIO
from torchere.strategies.base import TrainingTypePlugin


class SingleDeviceStrategy(TrainingTypePlugin):
    """One process on one device."""

    strategy_name = "single_device"
    root_device: torch.device = torch.device("cpu")

    def __init__(self, device: torch.device | str | None = None, checkpoint_io: CheckpointIO | None = None) -> None:
        super().__init__(checkpoint_io)
        self._devices = [] if device is None else [checked_device(self, "device", device)]
        self.root_device = torch.device("cpu" if device is None else device)

    @property
    def devices(self) -> list[torch.device]:
        return self._devices

    def default_device_count(self, available: int) -> int:
        return 1

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        if len(devices) > 1 or (num_nodes or 1) > 1:
            asked = f"devices={len(devices)}" if len(devices) > 1 else f"num_nodes={num_nodes}"
            raise ConfigurationError(
                f'strategy={self.strategy_name!r} uses one device, but {asked}. Leave that out, or use strategy="ddp".'
            )
        self._devices, self.root_device = devices, devices[0]
