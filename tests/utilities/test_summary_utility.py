import random

import pytest
import torch
from torch import nn

import torchere
from torchere.callbacks import ModelSummary
from torchere.errors import ConfigurationError
from torchere.utilities import model_summary

from reference import Net, loader, trainer


def recurrent(pl):
    class Recurrent(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.rnn, self.unused = nn.LSTM(3, 5), nn.Linear(40, 40).requires_grad_(False).eval()
            self.head, self.scale = nn.Sequential(nn.Linear(5, 2), nn.ReLU()), nn.Parameter(torch.ones(2))
            self.example_input_array = {"inputs": torch.zeros(7, 1, 3)}

        def forward(self, inputs):
            return self.head(self.rnn(inputs)[0]) * self.scale

    return Recurrent()


@pytest.mark.parametrize("max_depth", [0, 1, -1])
def test_lightnings_numbers(max_depth):
    lightning = pytest.importorskip("lightning.pytorch")
    theirs = lightning.utilities.model_summary.summarize(recurrent(lightning), max_depth)
    ours = model_summary.summarize(recurrent(torchere), max_depth)
    names = [name for name, value in vars(type(theirs)).items() if isinstance(value, property)]
    for name in set(names) - {"named_modules", "model_size"}:
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.model_size == pytest.approx(theirs.model_size)
    assert ours._get_summary_data() == theirs._get_summary_data()


def test_lightnings_short_counts():
    theirs = pytest.importorskip("lightning.pytorch.utilities.model_summary").get_human_readable_count
    counts = [0, 999, 1000, 1234, 99_999, 123_456, 2_000_000, 7_300_000_000, 5 * 10**15]
    assert [*map(model_summary.get_human_readable_count, counts)] == [*map(theirs, counts)]


def test_it_leaves_no_trace_even_if_the_example_fails():
    class Failing(Net):
        def forward(self, batch):
            raise ValueError(torch.rand(1) + random.random())

    model = Failing()
    model.example_input_array, before = torch.zeros(1), (torch.get_rng_state().tolist(), random.getstate())
    with pytest.raises(ValueError, match="tensor"):
        model_summary.summarize(model)
    assert (torch.get_rng_state().tolist(), random.getstate()) == before
    assert model.net.training and not model.net._forward_hooks


def test_a_plain_module_with_a_lazy_layer():
    with pytest.warns(UserWarning, match=r"lazy parameters, such as 1\.weight"):
        text = str(model_summary.summarize(nn.Sequential(nn.Linear(4, 500), nn.LazyLinear(2))))
    assert text.splitlines()[1].split() == ["0", "Linear", "2.5", "K", "train"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_callback_takes_scripted_layers(capsys):
    model = Net()
    model.net, model.example_input_array = torch.jit.script(model.net), [[torch.zeros(1, 4)]]
    trainer(callbacks=ModelSummary()).fit(model, loader())
    assert "RecursiveScriptModule" in capsys.readouterr().out


def test_the_callback_passes_keywords_to_an_override():
    class Mine(ModelSummary):
        def summarize(self, *args, **keywords):
            seen.update(keywords)

    seen = {}
    trainer(callbacks=Mine(colour="red")).fit(Net(), loader())
    assert seen == {"colour": "red", "total_flops": 0}
    with pytest.raises(ConfigurationError, match="colour"):
        ModelSummary(colour="red")
