"""The private names of Lightning's CLI, checked against the real one."""

import sys

import lightning.pytorch
from lightning.pytorch import cli as real

from torchere.cli import LightningCLI
from torchere.internals.lightning_cli import CLASS_PATH, INSTANTIATOR, UNCALLED_CLI_METHODS


class SavingModel(lightning.pytorch.LightningModule):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters()


def test_the_hyperparameters_that_the_cli_adds(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", f"--model={__name__}.SavingModel"])
    monkeypatch.setattr(real.LightningCLI, "instantiate_trainer", lambda _: None)
    hparams = real.LightningCLI(run=False, seed_everything_default=False).model.hparams
    assert set(hparams) == {CLASS_PATH, INSTANTIATOR} == {"_class_path", "_instantiator"}


def test_each_private_method_is_either_called_or_reported():
    private = {name for name in vars(real.LightningCLI) if name.startswith("_") and not name.startswith("__")}
    assert private - set(vars(LightningCLI)) == set(UNCALLED_CLI_METHODS)
    assert set(UNCALLED_CLI_METHODS) == {
        *("_add_configure_optimizers_method_to_model", "_add_instantiators", "_add_subcommands", "_dump_config"),
        *("_prepare_subcommand_parser", "_setup_parser_kwargs"),
    }
