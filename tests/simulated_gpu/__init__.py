"""CUDA devices for the CPU build of torch, which find wrong devices, races and needless waits.

Importing this package changes nothing, and does not import torch. activate/sitecustomize.py turns the simulator on.
docs/simulated_gpu.md is the manual.
"""

from simulated_gpu.probes import (
    RACE_PREFIX,
    Copy,
    Race,
    Wait,
    copies,
    device_work,
    host_waits,
    host_work,
    is_active,
    now,
    races,
    reset,
)

__all__ = [
    "RACE_PREFIX",
    "Copy",
    "Race",
    "Wait",
    "copies",
    "device_work",
    "host_waits",
    "host_work",
    "is_active",
    "now",
    "races",
    "reset",
]
