"""Starting ranks on GPUs. Each test is a program of its own, because a parent that has used the GPU cannot fork."""

import pytest
import torch

import torchere as pl
from torchere.testing import check_plugin

from jobs import PYTHON, run
from programs import command
from reference import Net, trainer

pytestmark = [pytest.mark.cuda, pytest.mark.processes]


def in_a_new_process(function, *arguments, **options):
    program = f"import {__name__} as tests; tests.{function.__name__}(*{arguments!r})"
    with open("program.py", "w") as file:
        file.write(f"if __name__ == '__main__':\n    {program}\n")
    return run(PYTHON, "program.py", timeout=400, **options)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_each_launcher(strategy):
    run(*command("train", accelerator="cuda", strategy=strategy, devices=min(2, torch.cuda.device_count())))


def run_the_kit(strategy, devices):
    for precision in ("32-true", "16-mixed", "bf16-mixed"):
        check_plugin(strategy, accelerator="cuda", devices=devices, precision=precision)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_conformance_kit_on_forked_ranks(devices):
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")
    in_a_new_process(run_the_kit, "ddp_fork", devices)


class Drawing(Net):
    def predict_step(self, batch, batch_idx):
        return torch.rand((), device=self.device)


def draw_in_ranks(strategy):
    def draw():
        return trainer(accelerator="cuda", strategy=strategy, devices=1).predict(Drawing(), [0])[0].item()

    draws = []
    for seed in (pl.seed_everything, None, torch.manual_seed):
        seed and seed(1)
        draws.append(draw())
    assert not torch.cuda.is_initialized()
    torch.manual_seed(1)
    assert draws[0] == draws[2] == torch.rand((), device="cuda").item() != draws[1]


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_a_seed_reaches_the_ranks_devices_and_the_next_run_draws_anew(strategy):
    in_a_new_process(draw_in_ranks, strategy)


@pytest.mark.parametrize("torchere_comes_first", [True, False])
def test_asking_whether_there_is_a_gpu_before_forking(torchere_comes_first, monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK")
    lines = ["import torch; torch.cuda.is_available()", "from reference import Net, loader, trainer"]
    lines = [*lines[:: -1 if torchere_comes_first else 1], "run = trainer(accelerator='cuda', strategy='ddp_fork')"]
    job = run(PYTHON, "-c", "\n".join([*lines, "run.fit(Net(), loader())"]), succeeds=torchere_comes_first)
    assert torchere_comes_first or "import torchere first" in job.output
