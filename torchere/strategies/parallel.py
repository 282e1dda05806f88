"""The base of training types that use several devices."""

from collections.abc import Iterable

import torch

from torchere import argument_checks as check
from torchere.plugins.device_argument import checked_device
from torchere.plugins.io import CheckpointIO
from torchere.strategies.base import TrainingTypePlugin


class ParallelStrategy(TrainingTypePlugin):
    """A training type with a list of devices. Left out, ``parallel_devices`` comes from the Trainer's ``devices``."""

    def __init__(
        self,
        parallel_devices: Iterable[torch.device | str] | None = None,
        checkpoint_io: CheckpointIO | None = None,
    ) -> None:
        super().__init__(checkpoint_io)
        given = parallel_devices or ()
        if isinstance(given, str) or not isinstance(given, Iterable):
            fix = 'give a list, such as ["cuda:0", "cuda:1"]. For a number of devices, use Trainer(devices=...).'
            check.reject(self, "parallel_devices", given, fix)
        self.parallel_devices = [checked_device(self, "parallel_devices", device) for device in given]
        if len({device.type for device in self.parallel_devices}) > 1:
            check.reject(self, "parallel_devices", given, "give devices of one type.")

    @property
    def devices(self) -> list[torch.device]:
        return self.parallel_devices

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        self.parallel_devices = devices
