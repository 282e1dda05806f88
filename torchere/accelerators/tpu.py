"""Google's TPUs, through torch_xla."""

import os
from importlib.util import find_spec
from typing import Any

import torch

from torchere.accelerators.base import Accelerator
from torchere.errors import ConfigurationError
from torchere.internals.devices import count_tpu_chips
from torchere.plugins.precision import PrecisionPlugin
from torchere.strategies import TrainingTypePlugin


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
        return bool(_has_torch_xla() and count_tpu_chips())

    @classmethod
    def auto_device_count(cls) -> int:
        if not (_has_torch_xla() and (os.environ.get("PJRT_DEVICE") == "CPU" or cls.is_present())):
            return 0
        from torch_xla import runtime

        return int(runtime.global_runtime_device_count())

    def compose(
        self,
        training_type: TrainingTypePlugin,
        precision: PrecisionPlugin,
        devices: list[torch.device],
        num_nodes: int | None,
    ) -> None:
        from torch_xla import runtime

        # On a pod the same program runs on every host, and each sees the devices of all.
        if not training_type.cluster_environment and (hosts := runtime.process_count()) > 1:
            raise ConfigurationError(
                f"These XLA devices belong to {hosts} processes, as on a TPU pod. strategy="
                f"{training_type.strategy_name!r} runs on one host: on several, each would take itself for rank 0. "
                "Use a TPU slice of one host."
            )
        super().compose(training_type, precision, devices, num_nodes)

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


def _has_torch_xla() -> bool:
    """One that was built for another torch is refused here, because importing it would fail on a missing symbol."""
    if not find_spec("torch_xla"):
        return False
    from importlib import metadata  # Slow to import.

    try:
        version = metadata.version("torch_xla")
    except metadata.PackageNotFoundError:  # A source folder on the path.
        return True
    if (release := version.split(".")[:2]) != torch.__version__.split(".")[:2]:
        raise ConfigurationError(
            f"torch_xla {version} was built for torch {'.'.join(release)}, but this is torch {torch.__version__}. "
            "Install both in one version, as torchere's extra `xla` does. To train without XLA, uninstall torch_xla "
            'or name another accelerator, such as accelerator="cpu".'
        )
    return True
