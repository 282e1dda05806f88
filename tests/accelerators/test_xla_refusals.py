"""What the TPU accelerator refuses before it runs. torch_xla is a stand-in here, since a pod cannot be had."""

import sys
from importlib import invalidate_caches
from pathlib import Path

import pytest
import torch

import torchere as pl

from reference import trainer


@pytest.fixture
def install_torch_xla(monkeypatch):
    def install(version, hosts=1):
        for folder in ("torch_xla", f"torch_xla-{version}.dist-info"):
            Path(folder).mkdir()
        Path(f"torch_xla-{version}.dist-info/METADATA").write_text(f"Name: torch_xla\nVersion: {version}\n")
        Path("torch_xla/__init__.py").touch()
        runtime = f"def process_count(): return {hosts}\ndef global_runtime_device_count(): return {4 * hosts}\n"
        Path("torch_xla/runtime.py").write_text(runtime)
        monkeypatch.syspath_prepend(Path.cwd())
        invalidate_caches()

    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    names = ("torch_xla", "torch_xla.runtime")
    real = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    yield install
    for name in names:
        sys.modules.pop(name, None)
    sys.modules.update(real)


RELEASE = ".".join(torch.__version__.split(".")[:2])


@pytest.mark.parametrize("strategy", ["auto", "xla"])
def test_a_pod(install_torch_xla, strategy):
    install_torch_xla(f"{RELEASE}.0", hosts=2)
    with pytest.raises(pl.ConfigurationError, match=r"2 processes, as on a TPU pod.*one host"):
        trainer(accelerator="tpu", strategy=strategy)


def test_a_launchers_several_processes(install_torch_xla, monkeypatch):
    install_torch_xla(f"{RELEASE}.0")
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(pl.ConfigurationError, match=r"'xla' is one process on one host.*found 2 processes"):
        trainer(accelerator="tpu")


@pytest.mark.parametrize("accelerator", ["auto", "tpu"])
def test_a_torch_xla_for_another_torch_is_named_and_not_imported(install_torch_xla, accelerator):
    install_torch_xla("2.1.0")
    if accelerator == "auto" and torch.cuda.device_count():
        pytest.skip("a GPU may be chosen first")
    with pytest.raises(pl.ConfigurationError, match=rf"2\.1\.0 was built for torch 2\.1, but this is torch {RELEASE}"):
        trainer(accelerator=accelerator)
    assert "torch_xla" not in sys.modules and trainer(accelerator="cpu").world_size == 1
