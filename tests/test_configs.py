"""OmegaConf's containers as hyperparameters and as arguments."""

import enum
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import yaml

import torchere as pl
from torchere.internals.omegaconf import root_of
from torchere.loggers import CSVLogger
from torchere.plugins import TorchCheckpointIO

from reference import Net, assert_same_weights, loader, plain_loop, sgd, trainer

omegaconf = pytest.importorskip("omegaconf")
instantiate = pytest.importorskip("hydra.utils").instantiate
OmegaConf = omegaconf.OmegaConf

TEXT = r"""
rate: 0.1
token: ???
template: \${not.resolved}
model:
  widths: [8, "${model.depth}"]
  depth: 2
  rate: ${rate}
  name: run-${oc.env:CONFIG_TEST_NAME}
  secret: ???
  broken: ${oc.env:CONFIG_TEST_UNSET}
  pattern: \${kept}
"""
MODEL = {"widths": [8, 2], "depth": 2, "rate": 0.1, "name": "run-a", "pattern": "${kept}"}


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setenv("CONFIG_TEST_NAME", "a")
    made = OmegaConf.create(TEXT)
    OmegaConf.set_struct(made, True)
    return made


class AsArgument(Net):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        self.config = config


class AsWhole(Net):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.config = config


class Data(pl.DataModule):
    def __init__(self, data):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader()


def saved(model, datamodule=None, path="model.ckpt", **arguments):
    (run := trainer(**arguments)).fit(model, None if datamodule else loader(), datamodule=datamodule)
    run.save_checkpoint(path)
    torch.load(path, weights_only=True)
    return path


def assert_is_the_model_node(node):
    assert isinstance(node, omegaconf.DictConfig) and isinstance(node.widths, omegaconf.ListConfig)
    assert {key: getattr(node, key) for key in MODEL} == MODEL and OmegaConf.is_missing(node, "secret")
    with pytest.raises(omegaconf.errors.InterpolationResolutionError):
        _ = node.broken


@pytest.mark.parametrize("cls", [AsArgument, AsWhole])
def test_a_config_comes_back_with_the_values_that_it_had(cls, config, monkeypatch):
    path = saved(model := cls(config), Data(config.model))
    monkeypatch.setenv("CONFIG_TEST_NAME", "b")
    loaded = cls.load_from_checkpoint(path)
    assert_same_weights(loaded, model)
    assert_is_the_model_node(loaded.config.model)
    assert_is_the_model_node(Data.load_from_checkpoint(path).hparams.data)  # Its root is gone.
    assert OmegaConf.is_missing(loaded.config, "token") and loaded.config.template == "${not.resolved}"
    assert torch.load(path)["datamodule_hyper_parameters"]["data"]["widths"] == [8, 2]


def test_keywords_replace_an_item_of_a_config_or_all_of_it(config):
    path = saved(AsWhole(config))
    assert AsWhole.load_from_checkpoint(path, rate=0.5).config.rate == 0.5
    assert AsWhole.load_from_checkpoint(path, config=OmegaConf.create({"rate": 2})).hparams == {"rate": 2}


class Colour(enum.Enum):
    RED = 1


@dataclass
class Schema:
    colour: Colour = Colour.RED
    root: Path = Path("data")
    shares: dict[Colour, float] = field(default_factory=lambda: {Colour.RED: 0.5})
    size: int = "???"


def test_a_structured_config_and_a_list_keep_their_values():
    values = [OmegaConf.structured(Schema), OmegaConf.create([1, {"a": 2}])]
    schema, items = AsArgument.load_from_checkpoint(saved(AsArgument(values))).config
    assert (schema.colour, schema.root, schema.shares[Colour.RED]) == (Colour.RED, Path("data"), 0.5)
    assert OmegaConf.is_missing(schema, "size") and OmegaConf.is_list(items) and items[1].a == 2


def test_a_config_that_holds_objects_is_left_out_by_name():
    config = instantiate({"activation": {"_target_": "torch.nn.ReLU"}})
    with pytest.warns(UserWarning, match="not plain data: config"):
        assert torch.load(saved(AsArgument(config)))["hparams_left_out"] == ["config"]


@pytest.mark.parametrize("cls", [AsArgument, AsWhole])
def test_a_program_without_omegaconf_gets_attribute_access(cls, config, monkeypatch):
    path = saved(cls(config))
    monkeypatch.delitem(sys.modules, "omegaconf")
    loaded = cls.load_from_checkpoint(path).config
    assert {key: getattr(loaded.model, key) for key in MODEL} == MODEL and loaded.template == "${not.resolved}"
    assert "omegaconf" not in sys.modules


def test_loggers_get_resolved_dicts_and_lists(config):
    saved(AsWhole(config), Data(config.model.widths), logger=CSVLogger("logs"))
    logged = yaml.safe_load(Path("logs/lightning_logs/version_0/hparams.yaml").read_text())
    assert logged["model"] == MODEL | {"secret": "???", "broken": "${oc.env:CONFIG_TEST_UNSET}"}
    assert logged["data"] == [8, 2] and logged["rate"] == 0.1


def test_hydra_can_build_the_trainer():
    run = instantiate(
        {
            "_target_": "torchere.Trainer",
            "accelerator": "cpu",
            "devices": 1,
            "max_epochs": 1,
            "enable_progress_bar": False,
            "callbacks": [{"_target_": "torchere.callbacks.LearningRateMonitor"}],
            "logger": [{"_target_": "torchere.loggers.CSVLogger", "save_dir": name} for name in "ab"],
            "plugins": [{"_target_": "torchere.plugins.AsyncCheckpointIO"}],
        }
    )
    run.fit(model := Net(), loader())
    assert_same_weights(model, plain_loop(loader(), optimizer=sgd))
    assert [logger.save_dir for logger in run.loggers] == ["a", "b"]
    assert type(run.strategy.checkpoint_io) is not TorchCheckpointIO
    assert any(isinstance(callback, pl.callbacks.LearningRateMonitor) for callback in run.callbacks)


def test_several_loaders_may_come_in_a_config():
    class Counts(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("samples", len(batch[0]), reduce_fx="sum")

    loaders = OmegaConf.create([loader(samples=5), loader(samples=7)], flags={"allow_objects": True})
    assert [sum(result.values()) for result in trainer().validate(Counts(), loaders, verbose=False)] == [5, 7]


def test_devices_and_compile_may_be_configs():
    assert len(trainer(devices=OmegaConf.create([0, 1]), strategy="dp").strategy.devices) == 2
    options = trainer(compile=OmegaConf.create({"options": {"epilogue_fusion": True}})).compile_options
    assert type(options["options"]) is dict and options == {"options": {"epilogue_fusion": True}}


def test_a_config_in_an_optimizers_state_does_not_stop_a_safe_load():
    def adamax(parameters):
        return torch.optim.Adamax(parameters, betas=OmegaConf.create([0.8, 0.9]))

    path = saved(Net(optimizer=adamax))
    trainer(max_epochs=2).fit(resumed := Net(optimizer=adamax), loader(), ckpt_path=path)
    assert_same_weights(resumed, plain_loop(loader(), epochs=2, optimizer=adamax))


def resumes(model):
    (run := trainer(max_epochs=2)).fit(model, loader(), ckpt_path="last")
    return run.ckpt_path is not None


@pytest.mark.parametrize("cls", [AsArgument, AsWhole])
def test_last_compares_what_interpolations_lead_to_but_not_the_time(cls):
    def node(rate, time):
        text = "rate: 0\nstart: ${now:%S}\nmodel: {inner: {rate: '${rate}'}, folder: 'runs/${start}'}"
        made = OmegaConf.merge(OmegaConf.create(text), {"rate": rate})
        OmegaConf.get_cache(root_of(made.model))["now"][("%S",)] = time
        assert made.model.folder == f"runs/{time}"
        return made.model

    pytest.importorskip("hydra.core.utils").setup_globals()
    saved(cls(node(0.1, "17")), path="checkpoints/first.ckpt")
    assert resumes(cls(node(0.1, "42")))
    with pytest.raises(pl.CheckpointError, match=r"inner\.rate was 0\.1 and is 0\.2\. Give"):
        resumes(cls(node(0.2, "17")))


def test_last_resumes_a_checkpoint_that_has_only_the_name_of_a_config(config):
    old = torch.load(path := saved(AsArgument(config), path="checkpoints/old.ckpt"))
    old |= {"hyper_parameters": {}, "hparams_left_out": ["config"]}
    old["loops"]["identity"] = {"": {"config": "DictConfig"}}
    torch.save(old, path)
    assert resumes(AsArgument(config))
