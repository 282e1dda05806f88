"""Google's TPUs, through torch_xla."""

import os
from importlib.util import find_spec
from typing import Any

import torch

from torchere.accelerators.base import Accelerator
from torchere.internals.devices import count_tpu_chips


class TPUAccelerator(Accelerator):
    """TPUs, or XLA's CPU devices where PJRT_DEVICE=CPU is set."""

    accelerator_name = "tpu"
    device_type = "xla"
    auto_priority = 30
    missing_dtypes = (torch.float16, torch.float64)
    default_strategy = "xla"
    is_lazy = True
    how_to_get = "Install torch_xla, in the version of torch. Without a TPU, set PJRT_DEVICE=CPU"

    @classmethod
    def is_present(cls) -> bool:
        return bool(find_spec("torch_xla") and count_tpu_chips())

    @classmethod
    def auto_device_count(cls) -> int:
        if not (find_spec("torch_xla") and (os.environ.get("PJRT_DEVICE") == "CPU" or cls.is_present())):
            return 0
        from torch_xla import runtime

        return int(runtime.global_runtime_device_count())

    def precision_alias(self, name: str) -> str:
        return "tpu-bf16" if name in ("bf16", "bf16-mixed") else name

    def random_state(self) -> dict[str, Any]:
        from torch_xla.core import xla_model

        return super().random_state() | {"xla": xla_model.get_rng_state()}

    def set_random_state(self, state: dict[str, Any]) -> None:
        from torch_xla.core import xla_model

        super().set_random_state(state)
        if "xla" in state:
            xla_model.set_rng_state(state["xla"])
