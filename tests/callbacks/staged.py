"""One model with a backbone, for Lightning and for torchere, and the checks that callbacks which change it share."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import torchere

from reference import QUIET, assert_same_weights, loader, sgd


def staged(pl=torchere, batch_norm=False, trained=lambda model: (p for p in model.parameters() if p.requires_grad)):
    class Staged(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if batch_norm else nn.Tanh())
            self.head = nn.Linear(8, 2)

        def forward(self, inputs):
            return self.head(self.backbone(inputs))

        def training_step(self, batch, batch_idx):
            return nn.functional.mse_loss(self(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self(batch[0])

        def configure_optimizers(self):
            optimizer = sgd(trained(self))
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    torch.manual_seed(3)
    return Staged()


def fit(callbacks, model=None, pl=torchere, batch_size=4, samples=12, validates=False, ckpt_path=None, **arguments):
    run = pl.Trainer(**QUIET | {"accelerator": "cpu", "max_epochs": 4, "num_sanity_val_steps": 0} | arguments)
    run.callbacks += callbacks if isinstance(callbacks, list) else [callbacks]
    validation = loader(4, 8) if validates else None
    run.fit(staged(pl) if model is None else model, loader(batch_size, samples), validation, ckpt_path=ckpt_path)
    return run


def on_both(program):
    """What ``program(pl)`` returns for the real Lightning, and for torchere."""
    lightning = pytest.importorskip("lightning.pytorch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Lightning has much advice.
        theirs = program(lightning)
    return theirs, program(torchere)


def assert_same_model(first, second, tolerance=0.0):
    """By name, since pruning changes the order of a layer's parameters."""
    first, second = (torchere.data.map_tensors(dict(each.state_dict()), _whole) for each in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_lightnings_weights(make_callback, batch_norm=False, **arguments):
    theirs, ours = on_both(lambda pl: fit(make_callback(pl.callbacks), staged(pl, batch_norm), pl, **arguments))
    assert_same_weights(theirs.lightning_module, ours.model)
    return theirs, ours


class SavesEverywhere(torchere.Callback):
    def __init__(self):
        self.paths = []

    def save(self, trainer, module):
        self.paths.append(Path(f"{len(self.paths)}-epoch-{trainer.current_epoch}-step-{trainer.global_step}.ckpt"))
        trainer.save_checkpoint(self.paths[-1])

    on_train_epoch_start = on_train_round_end = on_train_epoch_end = save


def assert_resumes_exactly(make_callbacks, make_model=staged, stops=(), every=1, **arguments):
    """From a checkpoint of each moment, and from one that is saved after ``max_steps`` has ended a run at ``stops``."""
    saver = SavesEverywhere()
    unbroken = fit([*make_callbacks(), saver], make_model(), **arguments)
    paths = saver.paths[::every]
    for stop in stops:
        paths.append(f"stopped-{stop}.ckpt")
        fit(make_callbacks(), make_model(), max_steps=stop, **arguments).save_checkpoint(paths[-1])
    for path in paths:
        model = make_model()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(1)  # Nothing may rest on the new model's first values.
        resumed = fit(make_callbacks(), model, ckpt_path=path, **arguments)
        try:
            assert_same_model(resumed.model, unbroken.model)
        except AssertionError as error:
            raise AssertionError(f"From {path}: {error}") from None


def assert_starts_afresh(callback, make_model=staged):
    fresh = copy.deepcopy(callback)
    fit(callback, make_model(), samples=8, max_epochs=5)
    assert_same_model(fit(callback, make_model()).model, fit(fresh, make_model()).model)
