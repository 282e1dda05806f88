"""Building a model again from a checkpoint that was written under the CLI, and what such a file may not do."""

import sys
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from cli_helpers import DEFAULTS, assert_same_weights, command, error_of
from cli_program import Injected, Regressor, Samples, Shape

import torchere as pl
from torchere.cli import instantiate_module

INJECTED = """--model.activation=torch.nn.LeakyReLU --model.activation.negative_slope=0.3 --model.shape.width=5
--model.optimizer=SGD --model.optimizer.lr=0.02 --model.sizes=[3,4]""".split()  # noqa: SIM905


def saved(*words, **arguments):
    cli = command("fit", *words, save_config_callback=None, **arguments)
    cli.trainer.save_checkpoint("model.ckpt")
    return cli.model


def assert_is_as_injected(model):
    assert (model.net[1].negative_slope, model.shape, model.sizes) == (0.3, Shape(5), (3, 4))
    optimizer = model.configure_optimizers()[0][0]
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.SGD, 0.02)


def test_injected_objects_are_built_again():
    trained = saved(*INJECTED, model=Injected)
    loaded = Injected.load_from_checkpoint("model.ckpt")
    assert_same_weights(loaded, trained)
    assert loaded.hparams == trained.hparams
    assert_is_as_injected(loaded)
    assert_is_as_injected(instantiate_module(Injected, trained.hparams))
    for given in (torch.nn.ELU(), {"class_path": "torch.nn.ELU"}):
        assert type(Injected.load_from_checkpoint("model.ckpt", activation=given).net[1]) is torch.nn.ELU


def test_the_base_class_finds_the_subclass_and_so_does_ckpt_path():
    trained = saved("--model=Injected", *INJECTED, "--data=Samples", "--data.batch_size=6", model=None, data=None)
    assert_is_as_injected(pl.Module.load_from_checkpoint("model.ckpt"))
    data = pl.DataModule.load_from_checkpoint("model.ckpt")
    assert (type(data), data.hparams.batch_size) == (Samples, 6)
    model = command("validate", "--model=Regressor", "--ckpt_path=model.ckpt", model=None).model
    assert_is_as_injected(model)
    assert_same_weights(model, trained)


def test_ckpt_path_gives_the_hyperparameters_and_says_what_it_overrides():
    trained = saved("--model.width=3", "--model.note=007", "--optimizer=SGD")
    model = command("validate", "--ckpt_path=model.ckpt").model
    assert_same_weights(model, trained)
    assert model.hparams.note == Regressor.load_from_checkpoint("model.ckpt").hparams.note == "007"
    with pytest.warns(UserWarning, match="width=3 in place of 4"):
        command("validate", "--ckpt_path=model.ckpt", "--model.width=4", save_config_callback=None)


def test_the_support_can_be_turned_off():
    model = command(*INJECTED, model=Injected, load_from_checkpoint_support=False).model
    assert model.hparams.activation is model.net[1] and "_instantiator" not in model.hparams


WITH_A_LAMBDA = pytest.mark.filterwarnings(r"ignore:\s*Unable to serialize")


class WithDefaults(Regressor):
    def __init__(self, weights: dict[int, float], shape: Shape, layer: Callable = torch.nn.ReLU, odd=lambda: None):
        super().__init__(shape.width)
        self.layer = layer


@WITH_A_LAMBDA
def test_values_that_a_config_would_distort_are_kept():
    with pytest.warns(UserWarning, match="will leave out these hyperparameters .*: odd"):
        trained = saved("--model.weights={1: 0.5}", "--optimizer=SGD", model=WithDefaults)
    loaded = WithDefaults.load_from_checkpoint("model.ckpt", odd=None)
    assert trained.hparams.weights == loaded.hparams.weights == {1: 0.5}
    assert trained.layer is loaded.layer is torch.nn.ReLU


@WITH_A_LAMBDA
def test_ckpt_path_takes_a_checkpoint_that_was_made_without_the_cli():
    trainer = pl.Trainer(**DEFAULTS)
    trainer.validate(WithDefaults({}, Shape(3), "torch.relu", None), datamodule=Samples(), verbose=False)
    trainer.save_checkpoint("model.ckpt")
    model = command("validate", "--model.weights={}", "--ckpt_path=model.ckpt", model=WithDefaults).model
    assert model.net[0].out_features == 3


class Marker:
    """An imported class that no model asks for."""

    def __init__(self):
        Path("marker").touch()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("checkpoint"))
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            patch.setenv(name, "0")
        saved(*INJECTED, model=Injected)
        return torch.load("model.ckpt")


@pytest.mark.parametrize(
    "entries",
    [
        {"_instantiator": "not_imported.build"},
        {"_class_path": "not_imported.Layer"},
        {"_class_path": f"{__name__}.Marker"},
        {"activation": "not_imported.Layer"},
        {"optimizer": {"class_path": "not_imported.Layer"}},
        {"anything": {"class_path": "not_imported.Layer"}},
        {"anything": [{"class_path": f"{__name__}.Marker"}]},
        {"anything": f"{{class_path: {__name__}.Marker}}"},
    ],
    ids=str,
)
def test_a_checkpoint_cannot_import_or_call_other_code(entries, checkpoint, monkeypatch, capsys):
    Path("not_imported.py").write_text("import torch\nclass Layer(torch.nn.Module): ...\n")
    monkeypatch.syspath_prepend(Path.cwd())
    torch.save(checkpoint | {"hyper_parameters": checkpoint["hyper_parameters"] | entries}, "model.ckpt")
    with pytest.raises(pl.ConfigurationError, match=r"not_imported|Marker"):
        Injected.load_from_checkpoint("model.ckpt")
    if "_instantiator" not in entries:
        words = ["validate", "--model=Injected", *INJECTED, "--ckpt_path=model.ckpt"]
        assert error_of(capsys, *words, model=None).startswith("--ckpt_path model.ckpt")
    assert "not_imported" not in sys.modules and not Path("marker").exists()
