"""Hyperparameters that no longer say what a module was built with get a warning."""

from argparse import Namespace
from dataclasses import dataclass

import pytest

from reference import Net, loader, trainer


class Keeps(Net):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()


class Extends(Keeps):
    def __init__(self, config):
        super().__init__(config)
        config.insert(0, 4)


class Doubles(Net):
    def __init__(self, config):
        super().__init__()
        config = config * 2
        self.save_hyperparameters()


class FillsIn(Net):
    def __init__(self, config=None):
        super().__init__()
        config = tuple(config or [8])
        self.save_hyperparameters()


def reloaded(model, **overrides):
    (run := trainer(limit_train_batches=1)).fit(model, loader())
    run.save_checkpoint("model.ckpt")
    return type(model).load_from_checkpoint("model.ckpt", **overrides)


@pytest.mark.parametrize("cls", [Extends, Doubles])
def test_a_constructor_that_changes_its_argument_is_named_at_loading(cls):
    with pytest.warns(UserWarning, match=rf"{cls.__name__}\(\) changes its argument config.*changed twice"):
        reloaded(cls([8]))
    assert len(reloaded(cls([8]), config=[8]).hparams.config) == 2


def test_a_constructor_may_fill_in_a_default():
    assert reloaded(FillsIn()).hparams.config == (8,)


@dataclass
class Settings:
    inner: dict


@pytest.mark.parametrize("container", [dict, Namespace, Settings])
def test_a_config_that_was_changed_for_the_next_model_is_named_at_fit(container):
    config = container(inner=(inner := {"rate": 0.1}))
    first = Keeps(config)
    inner["rate"] = 0.2
    reloaded(Keeps(config))
    with pytest.warns(UserWarning, match=r"shares its config.*config\.inner\.rate was 0\.1 and is 0\.2.*deepcopy"):
        reloaded(first)


def test_a_config_may_be_changed_for_its_own_model_and_be_added_to_for_the_next():
    first = Keeps(config := {"rate": 0.1, "size": None})
    config |= {"size": 2, "fold": 1}
    second = Keeps(config)
    config["rate"] = 0.2
    assert reloaded(first).hparams.config == reloaded(second).hparams.config == config
