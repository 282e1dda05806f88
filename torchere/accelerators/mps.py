"""The GPU of Apple silicon."""

from typing import Any

import torch

from torchere.accelerators.base import Accelerator


class MPSAccelerator(Accelerator):
    """The GPU of Apple silicon, through Metal."""

    accelerator_name = "mps"
    device_type = "mps"
    auto_priority = 10
    missing_dtypes = (torch.float64,)

    @classmethod
    def auto_device_count(cls) -> int:
        return int(torch.backends.mps.is_available())

    def random_state(self) -> dict[str, Any]:
        return super().random_state() | {"mps": torch.mps.get_rng_state()}

    def set_random_state(self, state: dict[str, Any]) -> None:
        super().set_random_state(state)
        if "mps" in state:
            torch.mps.set_rng_state(state["mps"])
