"""What a checkpoint holds. docs/checkpoints.md promises it."""

import enum
import shutil
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchere as pl
from torchere.callbacks import EarlyStopping, ModelCheckpoint
from torchere.checkpoint_format import FORMAT_VERSION
from torchere.hyperparameters import AttributeDict

from jobs import PYTHON, TESTS, on_ranks, run
from reference import Net, Scalar, adam, assert_same_weights, fp16, loader, numbers, plain_loop, trainer


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Settings:
    depth: int
    colour: Colour


Size = namedtuple("Size", "width height")

ORDINARY = {
    "plain": [None, True, 1, 0.5, "text", b"bytes", (1, [2]), {"key": 1, 2: 3}],
    "standard": [Path("a/b"), {1, 2}, frozenset("a"), range(3), timedelta(hours=1), Namespace(rate=0.1)],
    "numeric": [np.float32(0.5), np.int64(3), np.float64(0.1), torch.float16, torch.device("cpu"), torch.Size([2])],
    "own": [Colour.RED, Settings(2, Colour.RED), Size(1, 2)],
}


class Configured(Scalar):
    def __init__(self, values, backbone=None, rate=0.1):
        super().__init__()
        self.save_hyperparameters()


def saved(model, path="model.ckpt", **arguments):
    (fitted := trainer(**arguments)).fit(model, numbers([1, 2]))
    fitted.save_checkpoint(path)
    return path


def test_ordinary_hyperparameters_come_back_with_their_types():
    model = Configured.load_from_checkpoint(saved(Configured(ORDINARY)), rate=0.2)
    assert model.hparams == {"values": ORDINARY, "backbone": None, "rate": 0.2} and model.weight == -3
    assert repr(model.hparams["values"]) == repr(ORDINARY)


@dataclass
class Derived:
    width: int

    def __post_init__(self):
        self.hidden = 4 * self.width


KINDS = [b"", OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, key=[1]), AttributeDict(rate=1), Derived(2)]
KINDS.append(np.arange(2000, dtype="int32"))


def test_kinds_of_dict_and_derived_attributes_come_back():
    values = Configured.load_from_checkpoint(saved(Configured(KINDS), logger=True)).hparams["values"]
    assert repr(values) == repr(KINDS) and values[4].rate == 1 and values[5].hidden == 8
    assert torch.load("model.ckpt")["hyper_parameters"]["values"][1:5] == KINDS[1:5]


def test_what_a_dataclass_derives_does_not_make_another_trial():
    def model(run_id):
        settings = Derived(2)
        settings.run_id, settings.root = run_id, settings
        return Configured(settings)

    saved(model(1), "checkpoints/first.ckpt")
    (resumed := trainer(max_epochs=2)).fit(model(2), numbers([1, 2]), ckpt_path="last")
    assert resumed.ckpt_path.endswith("first.ckpt")


def test_a_class_of_numpys_is_named_and_left_out():
    with pytest.warns(UserWarning, match="not plain data: values"):
        assert torch.load(saved(Configured(np.float32), logger=True))["hparams_left_out"] == ["values"]


def test_the_file_opens_safely_without_torchere():
    saved(Configured(ORDINARY), precision=fp16(), callbacks=ModelCheckpoint(), enable_checkpointing=True)
    program = "import sys; sys.modules['torchere'] = None; import torch; "
    keys = run(PYTHON, "-c", program + "print(*torch.load('model.ckpt', weights_only=True))").output.split()
    lightnings = "epoch global_step pytorch-lightning_version state_dict loops callbacks optimizer_states lr_schedulers"
    ours = "torchere_format torchere_version model_class NativeMixedPrecisionPlugin"
    assert set(keys) == {*lightnings.split(), "hyper_parameters", "hparams_name", *ours.split()}


def test_a_hyperparameter_that_is_no_plain_data_is_named_and_passed_again():
    class Model(Scalar):
        def __init__(self, activation=nn.Identity):
            super().__init__()
            self.save_hyperparameters()

        def on_train_start(self):
            assert caught

    with pytest.warns(UserWarning, match="not plain data: activation. Pass them to load_from_checkpoint") as caught:
        saved(Model(nn.ReLU))
    with pytest.raises(pl.CheckpointError, match=r"built with activation, which could not be stored.*by keyword"):
        Model.load_from_checkpoint("model.ckpt")
    assert Model.load_from_checkpoint("model.ckpt", activation=nn.Tanh).hparams.activation is nn.Tanh


@pytest.mark.parametrize("container", [dict, Namespace])
def test_hyperparameters_that_came_in_one_argument(container):
    class Model(Scalar):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.config = config

    model = Model.load_from_checkpoint(saved(Model(container(rate=0.1, depth=2))), depth=3)
    assert model.config == container(rate=0.1, depth=3) and model.hparams.rate == 0.1


def test_a_subclass_can_ignore_what_its_base_saved():
    class Model(Configured):
        def __init__(self, values):
            super().__init__(values)
            self.save_hyperparameters(ignore=["values", "backbone"])

    assert Model(1).hparams == {"rate": 0.1}


def test_a_schedule_written_with_numpy_still_loads_safely():
    class Model(Scalar):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedules = torch.optim.lr_scheduler
            return [optimizer], [
                schedules.LambdaLR(optimizer, lambda epoch: np.cos(epoch)),
                schedules.MultiStepLR(optimizer, np.arange(5, 7)),
            ]

    assert torch.load(saved(Model()))["optimizer_states"][0]["param_groups"][0]["lr"] == np.cos(1)


@on_ranks(2)
def test_the_weights_carry_the_plain_models_keys_whatever_wrapped_it(world):
    for strategy in ("ddp", "dp"):
        path = f"{strategy}_{0 if strategy == 'ddp' else torch.distributed.get_rank()}.ckpt"
        (fitted := trainer(strategy=strategy, devices=2)).fit(Net(), loader())
        fitted.save_checkpoint(path)
        assert list(torch.load(path)["state_dict"]) == list(Net().state_dict())


def test_a_compiled_part_leaves_no_mark_on_the_keys():
    def compiled():
        model = Net()
        model.net = torch.compile(model.net, backend="eager")
        return model

    (fitted := trainer()).fit(compiled(), loader())
    fitted.save_checkpoint("model.ckpt")
    assert list(torch.load("model.ckpt")["state_dict"]) == list(Net().state_dict())
    trainer(max_epochs=2).fit(model := compiled(), loader(), ckpt_path="model.ckpt")
    assert_same_weights(model, plain_loop(loader(), epochs=2))


class Fixture(Net):
    """The model in the fixture. It must stay as it is."""

    def __init__(self, values):
        super().__init__(optimizer=adam)
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        self.log("batch", batch_idx, on_step=False, on_epoch=True)
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit_fixture(seed, ckpt_path=None, **arguments):
    """``fit_fixture(0, max_steps=8).save_checkpoint(path)`` writes a fixture of the current format."""
    torch.manual_seed(seed)
    fitted = trainer(max_epochs=2, callbacks=EarlyStopping("batch", mode="max"), **arguments)
    fitted.fit(Fixture(ORDINARY), loader(shuffle=True), ckpt_path=ckpt_path)
    return fitted


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_each_format_opens_whole(version):
    path = TESTS / "fixtures" / f"format_{version}.ckpt"
    assert torch.load(path)["torchere_format"] == version
    assert Fixture.load_from_checkpoint(path).hparams["values"] == ORDINARY
    Path("checkpoints").mkdir()
    shutil.copy(path, "checkpoints")
    resumed, unbroken = fit_fixture(1, "last"), fit_fixture(0)
    assert resumed.ckpt_path.endswith(path.name)
    assert_same_weights(resumed.model, unbroken.model, 1e-6)  # Another processor may round differently.
    assert resumed.callback_metrics == unbroken.callback_metrics and resumed.global_step == 12
    assert resumed.early_stopping_callback.wait_count == unbroken.early_stopping_callback.wait_count == 1


def test_last_knows_a_model_of_format_1_by_its_plain_dicts():
    old = torch.load(saved(Configured(OrderedDict(a=[Counter("b")])), "checkpoints/old.ckpt"))
    del old["loops"]["identity"]
    old["hyper_parameters"]["values"] = {"a": [{"b": 1}]}
    torch.save(old | {"torchere_format": 1}, "checkpoints/old.ckpt")
    (resumed := trainer(max_epochs=2)).fit(Configured(OrderedDict(a=[Counter("b")])), numbers([1, 2]), ckpt_path="last")
    assert resumed.ckpt_path.endswith("old.ckpt")
