"""``ckpt_path="last"`` resumes a restart of the same trial, and never another trial in silence."""

import enum
import re
import time
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import torchere as pl
from torchere.trainer.checkpointing import descriptions

from reference import Scalar, numbers, trainer

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoints will leave out")


class Trial(Scalar):
    def __init__(self, setting):
        super().__init__()
        self.save_hyperparameters()


class Data(pl.DataModule):
    def __init__(self, setting):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return numbers([1, 2])


class Augment:
    def __init__(self, strength, **more):
        self._strength, self._made_at, self.generator = strength, time.perf_counter_ns(), np.random.default_rng()
        vars(self).update(more)

    def apply(self, batch): ...


class Colour(enum.Enum):
    RED, BLUE = 1, 2


@dataclass
class Settings:
    inner: object


def local_enum(index):
    class Local(enum.Enum):
        FIRST, SECOND = 1, 2

    return Local(index)


def closure(rate):
    def schedule(step):
        return rate

    return schedule


def one_of_two_lambdas(number):
    if number == 1:
        return lambda x: x + 1
    return lambda x: x - 1


def lambda_with_default(rate):
    return lambda step, rate=rate: rate


def lambda_with_global(rate):
    global RATE
    RATE = rate
    return lambda step: RATE


MAKERS = {
    "keyword of a partial": lambda n: partial(torch.optim.SGD, lr=n),
    "argument of a partial": lambda n: partial(max, n),
    "tensor in a partial": lambda n: partial(nn.functional.cross_entropy, weight=torch.full([2], n)),
    "class": lambda n: (nn.ReLU, nn.Tanh)[n - 1],
    "class in a dict": lambda n: {"layers": [(nn.ReLU, nn.Tanh)[n - 1]]},
    "number beside a class": lambda n: {"layer": nn.ReLU, "width": n},
    "functions of one name": lambda n: (torch.sum, np.sum)[n - 1],
    "lambda": one_of_two_lambdas,
    "default of a lambda": lambda_with_default,
    "global of a lambda": lambda_with_global,
    "closure": closure,
    "method": lambda n: Augment(n).apply,
    "object": Augment,
    "namespace": lambda n: SimpleNamespace(rate=n),
    "dataclass": Settings,
    "partial in a dataclass": lambda n: Settings(partial(max, n)),
    "enum": Colour,
    "local enum": local_enum,
    "path": lambda n: Path(f"fold_{n}"),
    "tensor": lambda n: torch.full([2], n),
    "date": lambda n: date(2020, 1, n),
    "pattern": lambda n: re.compile("a" * n),
    "layers with random weights": lambda n: nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2), nn.Dropout(n / 10)),
    "loss": lambda n: nn.CrossEntropyLoss(label_smoothing=n / 10),
    "class weights": lambda n: nn.CrossEntropyLoss(torch.full([2], float(n))),
}


def fit(model, datamodule=None, epochs=2):
    run = trainer(max_epochs=epochs, enable_checkpointing=True)
    run.fit(model, None if datamodule else numbers([1, 2]), datamodule=datamodule, ckpt_path="last")
    return run


@pytest.mark.parametrize("kind", MAKERS)
def test_another_trial_is_refused_and_the_same_one_resumes(kind):
    make = MAKERS[kind]
    fit(Trial(make(1)), epochs=1)
    with pytest.raises(pl.CheckpointError, match="another model's: setting"):
        fit(Trial(make(2)))
    assert fit(Trial(make(1))).ckpt_path


def test_the_data_modules_hyperparameters_count():
    fit(Scalar(), Data(partial(max, default=1)), epochs=1)
    with pytest.raises(pl.CheckpointError, match=r"setting\.default was 1 and is 2"):
        fit(Scalar(), Data(partial(max, default=2)))
    assert fit(Scalar(), Data(partial(max, default=1))).ckpt_path


def test_what_may_not_be_a_setting_is_a_warning():
    fit(Trial(Augment(1, size=3)), Data(1), epochs=1)
    with pytest.warns(
        UserWarning, match=r"may be another trial's: setting\.size was 3 and is 4; .* a Data, not a Other"
    ):
        assert fit(Trial(Augment(1, size=4)), type("Other", (Data,), {})(1)).ckpt_path


def test_what_is_too_large_to_compare_is_a_warning(monkeypatch):
    monkeypatch.setattr(descriptions, "BUDGET", 5)
    fit(Trial([nn.ReLU] * 9), epochs=1)
    with pytest.warns(UserWarning, match="setting cannot be compared in full"):
        assert fit(Trial([nn.ReLU] * 9)).ckpt_path


def test_two_lambdas_of_one_line_are_a_warning():
    first, second = lambda x: x + 1, lambda x: x - 1
    fit(Trial(first), epochs=1)
    with pytest.warns(UserWarning, match="setting cannot be compared in full"):
        fit(Trial(second))


def test_an_object_that_training_changed_is_still_the_same_trials():
    class Annealed(Trial):
        def on_train_epoch_end(self):
            self.hparams.setting.p /= 2

    fit(model := Annealed(nn.Dropout(0.5)), epochs=1)
    assert fit(model).ckpt_path and fit(Annealed(nn.Dropout(0.5)), epochs=3).ckpt_path


def test_a_checkpoint_without_descriptions_still_resumes():
    old = torch.load(path := fit(Trial(partial(max, 1)), epochs=1).checkpoint_callback.best_model_path)
    del old["loops"]["identity"]["objects"]
    torch.save(old, path)
    assert fit(Trial(partial(max, 1))).ckpt_path


def test_another_learning_rate_is_a_warning_though_no_hyperparameters_are_saved():
    class Unsaved(Scalar):
        def __init__(self, rate):
            super().__init__()
            self.rate = rate

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.rate)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    fit(Unsaved(0.1), epochs=1)
    assert fit(Unsaved(0.1)).ckpt_path
    with pytest.warns(UserWarning, match=r"another trial's: .*\['lr'\] was 0\.1, and fit ignores the new 0\.2\. If"):
        fit(Unsaved(0.2), epochs=3)
