"""NVIDIA GPUs."""

from typing import Any

import torch

from torchere.accelerators.base import Accelerator
from torchere.registry import Registry


class CUDAAccelerator(Accelerator):
    """NVIDIA GPUs, through CUDA."""

    accelerator_name = "cuda"
    device_type = "cuda"
    auto_priority = 20

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("cuda", cls)
        registry.alias("gpu", "cuda")

    @classmethod
    def auto_device_count(cls) -> int:
        return torch.cuda.device_count()  # Unlike is_available(), this leaves the process free to fork.

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)

    def random_state(self) -> dict[str, Any]:
        state = super().random_state()
        if torch.cuda.is_initialized():
            state["cuda"] = [torch.cuda.get_rng_state(device) for device in self._own_devices()]
        return state

    def set_random_state(self, state: dict[str, Any]) -> None:
        super().set_random_state(state)
        for device, device_state in zip(self._own_devices(), state.get("cuda", ()), strict=False):
            torch.cuda.set_rng_state(device_state, device)

    def _own_devices(self) -> list[torch.device]:
        training_type = self.training_type_plugin
        return training_type.devices if training_type.world_size == 1 else [training_type.root_device]
