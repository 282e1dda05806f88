"""A wrong key is named, with the nearest match, wherever it stands."""

from pathlib import Path

import pytest
from cli_helpers import command, error_of
from cli_program import Injected

import torchere as pl


@pytest.mark.parametrize(
    ("flags", "wrong", "right"),
    [
        ("fit --trainer.max_epoch=3", "trainer.max_epoch", "trainer.max_epochs"),
        ("--max_epochs 3", "max_epochs", "trainer.max_epochs"),
        ("--model.widht=3", "model.widht", "model.width"),
        ("--optimizer=Adam --optimizer.weight_decy=0.1", "weight_decy", "weight_decay"),
        ("--trainer.callbacks+=EarlyStopping --trainer.callbacks.patiense=1", "patiense", "patience"),
        ("--trainer.callbacks+=EarlyStoping", "EarlyStoping", "EarlyStopping"),
        ("--optimizer=torch.optim.Adamw", "Adamw", "AdamW"),
        ('--trainer.strategy={"class_path":"DDPStrategy","init_args":{"timeot":1}}', "timeot", "timeout"),
    ],
)
def test_in_a_flag(flags, wrong, right, capsys):
    message = error_of(capsys, *flags.split())
    assert repr(wrong) in message and f"Did you mean '{right}" in message and "\n" not in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trainer: {max_epoch: 3}", "'trainer.max_epoch'. Did you mean 'trainer.max_epochs'?"),
        ("trainr: {max_epochs: 3}", "'trainr.max_epochs'. Did you mean 'trainer.max_epochs'?"),
        ("trainer: {gpus: 1}", "'trainer.gpus'. Use accelerator="),
        ("model: {shape: {bais: false}}", "'model.shape.bais'. Did you mean 'model.shape.bias'?"),
        (
            "model: {activation: {class_path: torch.nn.LeakyReLU, init_args: {negative_slop: 1}}}",
            "In model.activation: LeakyReLU has no option 'negative_slop'. Did you mean 'negative_slope'?",
        ),
        (
            "trainer: {plugins: [{class_path: AsyncCheckpointIO, init_args: {checkpoint_io: "
            "{class_path: AsyncCheckpointIO, init_args: {checkpointio: null}}}}]}",
            "'checkpointio'. Did you mean 'checkpoint_io'?",
        ),
        (
            "trainer: {logger: {class_path: CSVLogger, init_arg: {save_dir: a}}}",
            "'init_arg'. Did you mean 'init_args'?",
        ),
        ("trainer: {callbacks: [{classpath: Timer}]}", "'classpath'. Did you mean 'class_path'?"),
        ("trainer: {callbacks: [{class_path: Timer, duration: 1}]}", "'duration'. A class's arguments go under"),
        ("trainer: {logger: lightning.pytorch.loggers.CsvLogger}", "CsvLogger. Did you mean 'CSVLogger'?"),
    ],
)
def test_in_a_file(text, expected, capsys):
    Path("config.yaml").write_text(text)
    message = error_of(capsys, "--model.activation=torch.nn.Tanh", "--config=config.yaml", model=Injected)
    assert expected in message and "\n" not in message


def test_in_a_file_with_subcommands(capsys):
    assert "Did you mean 'model.width'?" in error_of(capsys, "fit", "--config", "model: {widht: 1}")
    assert "Put --config after the subcommand" in error_of(capsys, "--config", "model: {width: 1}", "fit")


def test_in_the_trainer_defaults():
    with pytest.raises(pl.ConfigurationError, match=r"Did you mean 'trainer.max_epochs'\?"):
        command(trainer_defaults={"max_epoch": 1})
