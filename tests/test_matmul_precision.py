"""Either of torch's two ways to allow TF32 reaches spawned ranks, and gets through the conformance kit."""

from pathlib import Path

import pytest

from jobs import PYTHON, run

pytestmark = pytest.mark.processes

PROGRAM = """
import torch
from torchere.testing import check_plugin
from reference import Net, trainer

def read():
    return {reading}

class Model(Net):
    def predict_step(self, batch, batch_idx):
        return read()

if __name__ == "__main__":
    before = read()
    {setting}
    assert trainer(strategy="ddp_spawn", devices=1).predict(Model(), [0]) == [read()] != [before]
    check_plugin("single_device", accelerator="cpu")
"""


@pytest.mark.parametrize(
    ("setting", "reading"),
    [
        (
            "torch.set_float32_matmul_precision('high'); torch.backends.cudnn.allow_tf32 = False",
            "torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32",
        ),
        (
            "torch.backends.cuda.matmul.fp32_precision = 'tf32'; torch.backends.cudnn.conv.fp32_precision = 'ieee'",
            "torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision",
        ),
    ],
    ids=["older", "newer"],
)
def test_a_setting_reaches_spawned_ranks(setting, reading):
    Path("program.py").write_text(PROGRAM.format(setting=setting, reading=reading))
    run(PYTHON, "program.py")
