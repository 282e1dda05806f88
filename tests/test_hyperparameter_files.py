"""Hyperparameters in YAML and CSV files."""

from pathlib import Path

import pytest
import torch

import torchere as pl
from torchere import hyperparameter_files as files

from reference import Net, loader, trainer

VALUES = {"rate": 1e-5, "layers": [2, 3], "name": "Größe, groß", "code": "1e3", "none": None, "on": True, "empty": ""}


class Sized(Net):
    def __init__(self, width=1, shape=None):
        super().__init__()
        self.save_hyperparameters()


@pytest.fixture
def checkpoint():
    fitting = trainer()
    fitting.fit(Sized(width=2), loader())
    fitting.save_checkpoint("saved.ckpt")
    return "saved.ckpt"


@pytest.mark.parametrize(
    ("name", "save"), [("a.yaml", files.save_hparams_to_yaml), ("a.csv", files.save_hparams_to_tags_csv)]
)
def test_values_come_back_as_they_were(name, save):
    save(name, VALUES)
    assert files.load_hparams(name) == VALUES


def test_an_object_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="leaves out 'dtype'"):
        files.save_hparams_to_yaml("a.yaml", {"dtype": torch.float32, "width": 3})
    assert files.load_hparams("a.yaml") == {"width": 3}


def test_a_file_replaces_the_saved_values_and_keywords_replace_the_files(checkpoint):
    Path("a.yaml").write_text("width: 3\nshape: !!python/tuple [4, 5]\n")
    assert Sized.load_from_checkpoint(checkpoint, hparams_file="a.yaml").hparams == {"width": 3, "shape": (4, 5)}
    assert Sized.load_from_checkpoint(checkpoint, hparams_file=Path("a.yaml"), width=6).hparams.width == 6


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "width: !!python/object/apply:os.getcwd []", "not YAML of plain values"),
        ("a.yaml", "- 1", "holds a list"),
        ("a.csv", "key;value\nwidth;3", "Write a key, a comma and a value"),
        ("a.json", "{}", "give a .yaml"),
    ],
)
def test_a_bad_file(name, text, message, checkpoint):
    Path(name).write_text(text)
    with pytest.raises(pl.ConfigurationError, match=message):
        Sized.load_from_checkpoint(checkpoint, hparams_file=name)
