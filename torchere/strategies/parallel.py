"""The base of training types that use several devices."""

from collections.abc import Iterable

import torch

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
        self.parallel_devices = [torch.device(device) for device in parallel_devices or ()]

    @property
    def devices(self) -> list[torch.device]:
        return self.parallel_devices

    def assign_devices(self, devices: list[torch.device], num_nodes: int | None) -> None:
        self.parallel_devices = devices
