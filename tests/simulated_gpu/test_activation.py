"""How the simulated GPU is built and turned on, and that it does nothing until then."""

from pathlib import Path

import pytest
import torch

from jobs import PYTHON, run
from simulated_gpu import build

ACTIVATE = Path(__file__).parent / "activate"


@pytest.mark.processes
def test_importing_the_package_turns_nothing_on():
    program = "import sys, simulated_gpu as gpu; print(gpu.is_active(), gpu.races(), 'torch' in sys.modules)"
    assert run(PYTHON, "-c", program, PYTHONPATH=str(ACTIVATE.parents[1])).output == "False [] False\n"


@pytest.mark.cuda
@pytest.mark.simulator
@pytest.mark.processes
@pytest.mark.parametrize(("visible", "count"), [(None, 3), ("2, 0", 2), ("0,-1,1", 1), ("", 0)])
def test_the_folder_alone_gives_a_process_its_devices(visible, count, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    program = "import simulated_gpu, torch; print(simulated_gpu.is_active(), torch.accelerator.device_count())"
    job = run(PYTHON, "-c", program, PYTHONPATH=str(ACTIVATE), SIMULATED_GPUS="3")
    assert job.output == f"{count > 0} {count}\n"


def test_a_cuda_build_of_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(build.BuildError, match="needs the CPU build of torch"):
        build.build()


@pytest.mark.parametrize(("compiler", "message"), [("no-such-compiler", "Install g"), ("false", "did not compile")])
def test_a_missing_or_failing_compiler_is_named_as_the_cause(compiler, message, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(build, "OUTPUT", tmp_path)
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(build.BuildError, match=message):
        build.build()
