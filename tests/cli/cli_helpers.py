"""Making a LightningCLI in the test's own process."""

import sys
from unittest import mock

import pytest
import torch
from cli_program import Regressor, Samples

from torchere.cli import LightningCLI

from reference import QUIET

DEFAULTS = QUIET | {"accelerator": "cpu", "max_epochs": 1}
SUBCOMMANDS = ("fit", "validate", "test", "predict")


def command(*words, model=Regressor, data=Samples, cls=LightningCLI, **arguments):
    """Runs the words as a command line. Without a subcommand among them, it only builds."""
    arguments = {"trainer_defaults": DEFAULTS, "run": bool({*SUBCOMMANDS} & {*map(str, words)})} | arguments
    with mock.patch.object(sys, "argv", ["train.py", *map(str, words)]):
        return cls(model, data, **arguments)


def error_of(capsys, *words, **arguments):
    with pytest.raises(SystemExit) as stop:
        command(*words, **arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err.rpartition("\nerror: ")[2].strip()


def assert_same_weights(first, second):
    first, second = (each if isinstance(each, dict) else each.state_dict() for each in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
