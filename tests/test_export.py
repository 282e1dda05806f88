"""to_onnx and to_torchscript give what the module gives in evaluation mode."""

import io

import pytest
import torch

import torchere as pl

from reference import loader, network, trainer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # TorchScript is old.
INPUTS = torch.linspace(-1, 1, 12).reshape(3, 4)


class Exported(pl.Module):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(dropout=0.5)
        self.net[0].eval()

    def forward(self, inputs):
        return self.net(inputs)

    def test_step(self, batch, batch_idx): ...


def expected():
    return network().eval()(INPUTS)


def has_its_modes(model):
    return [layer.training for layer in model.net] == [False, True, True, True]


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchscript(method, has_run, tmp_path):
    model = Exported()
    model.example_input_array = INPUTS
    if has_run:
        trainer().test(model, loader())
    model.to_torchscript(tmp_path / "model.pt", method, example_inputs=INPUTS)
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.pt")(INPUTS), expected())
    assert has_its_modes(model)


@pytest.mark.parametrize("to_memory", [False, True])
def test_onnx(to_memory, tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), Exported()
    runtime.disable_telemetry_events()
    model.example_input_array, file = INPUTS, io.BytesIO() if to_memory else tmp_path / "model.onnx"
    model.to_onnx(file, input_names=["inputs"], dynamo=not to_memory)
    session = runtime.InferenceSession(file.getvalue() if to_memory else file, providers=["CPUExecutionProvider"])
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"inputs": INPUTS.numpy()})[0]), expected())
    assert has_its_modes(model)


def test_what_is_missing_is_named():
    with pytest.raises(pl.ConfigurationError, match=r"Pass example_inputs, or set self\.example_input_array"):
        Exported().to_torchscript(method="trace")
    with pytest.raises(pl.ConfigurationError, match="choose from 'script', 'trace'"):
        Exported().to_torchscript(method="compile")
