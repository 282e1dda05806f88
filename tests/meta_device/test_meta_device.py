"""Models from the meta device in one process. tests/large_models has them on several ranks."""

import pytest
import torch
from torch import nn

import torchere as pl
from torchere.meta_device.empty_init import building_empty
from torchere.utilities import load_weights

from reference import Net, assert_same_weights, loader, plain_loop, trainer


class Scaled(nn.Module):
    """Its ``reset_parameters`` also sets a submodule's weight, with a function that passes over meta tensors."""

    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(4, 4), nn.Parameter(torch.empty(4))
        self.register_buffer("steps", torch.empty(4, dtype=torch.long), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.trunc_normal_(self.inner.weight, mean=5, std=0.1, a=4, b=6)
        self.gain.data.fill_(2)
        self.steps = torch.arange(4, device=self.steps.device)

    def forward(self, inputs):
        return self.inner(inputs) * self.gain + self.steps


class Layers(Net):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        self.others = nn.ModuleList([nn.Embedding(3, 4, padding_idx=1), nn.LSTM(2, 2), nn.Conv1d(2, 2, 1)])


def set_up(model):
    trainer().validate(model, loader(), verbose=False)
    return model


def on_meta(make):
    with torch.device("meta"):
        return make()


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), building_empty])
def test_it_gets_the_weights_that_the_same_seed_gives_a_whole_model(context, capsys):
    torch.manual_seed(1)
    expected = Layers()
    torch.manual_seed(1)
    with context():
        model = Layers()
    assert model.net[0].weight.is_meta
    assert_same_weights(set_up(model), expected)
    assert "get their first values from reset_parameters" in capsys.readouterr().err


def test_outer_initialisers_ties_and_weights_that_have_values():
    model = Net()
    kept = model.net[0].weight.clone()
    model.more = on_meta(
        lambda: nn.ModuleList([Scaled(), nn.Linear(4, 4), nn.Linear(4, 4), nn.MultiheadAttention(4, 2)])
    )
    model.more[2].weight = model.more[1].weight.requires_grad_(False)
    scaled, first, second, attention = set_up(model).more
    assert scaled.inner.weight.min() > 4 and scaled.gain.tolist() == [2] * 4 and scaled.steps.tolist() == [0, 1, 2, 3]
    assert first.weight is second.weight and not first.weight.requires_grad and 0 < first.weight.abs().max() <= 0.5
    assert attention.in_proj_weight.any() and not attention.out_proj.bias.any()
    assert torch.equal(model.net[0].weight, kept)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_a_table_without_an_initialiser_is_refused_unless_it_kept_its_values(dtype):
    def make():
        (model := Net()).net[0].register_buffer("mask", torch.ones(2, 2, dtype=dtype).tril(), persistent=False)
        return model

    with pytest.raises(pl.ConfigurationError, match=r"net\.0\.mask was built on the meta device.*init_module"):
        set_up(on_meta(make))
    with building_empty():
        model = make()
    assert set_up(model).net[0].mask.tolist() == [[1, 0], [1, 1]]


def test_a_resume_and_load_from_checkpoint_fill_it():
    class OnMeta(Net):
        def __init__(self):
            with torch.device("meta"):
                super().__init__()

    (run := trainer()).fit(Net(), loader())
    run.save_checkpoint("first.ckpt")
    assert_same_weights(OnMeta.load_from_checkpoint("first.ckpt").net, plain_loop(loader()))
    trainer(max_epochs=2).fit(model := OnMeta(), loader(), ckpt_path="first.ckpt")
    assert_same_weights(model.net, plain_loop(loader(), 2))


def test_a_whole_model_ignores_empty_init():
    with trainer().init_module(empty_init=True):
        assert_same_weights(Net(), on_device := Net())
    assert not on_device.net[0].weight.is_meta


@pytest.mark.parametrize("kind", ["checkpoint", "bare", "safetensors"])
@pytest.mark.parametrize("make", [Layers, lambda: on_meta(Layers)], ids=["whole", "meta"])
def test_load_weights(kind, make):
    (run := trainer()).fit(saved := Layers(), loader())
    if kind == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(saved.state_dict(), path := "saved.safetensors")
    elif kind == "checkpoint":
        run.save_checkpoint(path := "saved")
    else:
        torch.save(saved.state_dict(), path := "saved")
    model = make()
    with pytest.raises(pl.CheckpointError, match=r"do not fit this Linear.*Missing key"):
        load_weights(model.net[0], path)
    load_weights(model.net, path, prefix="net.")
    load_weights(model.others, path, prefix="others.")
    assert_same_weights(set_up(model), saved)


def test_damaged_or_missing_safetensors(tmp_path):
    pytest.importorskip("safetensors.torch").save_file(Net().state_dict(), path := tmp_path / "model.safetensors")
    with pytest.raises(pl.CheckpointError, match="holds only weights"):
        trainer().fit(Net(), loader(), ckpt_path=tmp_path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(pl.CheckpointError, match="cut short, damaged"):
        load_weights(Net(), tmp_path)
    with pytest.raises(FileNotFoundError, match=r"other\.safetensors"):
        load_weights(Net(), "other.safetensors")
