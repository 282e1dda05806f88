"""Turns the simulated GPU on in this process. There is no way to turn it off again."""

import ctypes
import os
from itertools import takewhile
from pathlib import Path

import torch

from simulated_gpu import cuda_api, cuda_only_kernels, data_parallel, nccl, probes, storages
from simulated_gpu.build import build
from simulated_gpu.library import load


def install() -> None:
    """Call it right after torch is imported. With no device to show, torch stays as it is."""
    count = _visible_device_count()
    if count == 0:
        return
    library = load(build())
    if count > library.sim_max_devices():
        raise ValueError(f"SIMULATED_GPUS asks for {count} devices. Choose at most {library.sim_max_devices()}.")
    library.sim_install(count)
    _mark_strict_operators(library)
    cuda_api.install(library, count)
    storages.install(library)
    data_parallel.install()
    nccl.install()
    cuda_only_kernels.install()
    probes.connect(library)


def _visible_device_count() -> int:
    setting = os.environ.get("SIMULATED_GPUS") or "2"
    if not setting.isdecimal():
        raise ValueError(f"SIMULATED_GPUS={setting}: give a number of devices, such as 2.")
    count = int(setting)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    # CUDA reads the list up to the first entry that names no device.
    entries = [entry.strip() for entry in visible.split(",")]
    return len(list(takewhile(lambda entry: entry.isdecimal() and int(entry) < count, entries)))


def _mark_strict_operators(library: ctypes.CDLL) -> None:
    """Tell the library which operators refuse a CPU scalar tensor, from the table that generates CUDA's checks."""
    table = Path(torch.__file__).parents[1] / "torchgen/packaged/ATen/native/native_functions.yaml"
    for entry in table.read_text("utf-8").split("\n- func: ")[1:]:  # A YAML parser would take seconds.
        if "device_check: NoCheck" not in entry:
            name = entry.partition("(")[0]
            library.sim_add_strict_operator(f"aten::{name}".encode())
