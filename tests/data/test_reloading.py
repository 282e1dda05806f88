"""When the hooks are asked for loaders."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import torchere as pl
from torchere.callbacks import ModelCheckpoint

from reference import QUIET


def model_for(framework):
    class Model(framework.LightningModule):
        """Each loader draws its samples, and those of validation tell when they were asked for."""

        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def train_dataloader(self):
            return DataLoader(torch.rand(2))

        def val_dataloader(self):
            return DataLoader(torch.rand(1) + self.current_epoch + 100 * self.trainer.sanity_checking)

        def training_step(self, batch, batch_idx):
            self.validation_step(batch, batch_idx)
            return self.weight * batch.sum()

        def validation_step(self, batch, batch_idx):
            if not self.trainer.sanity_checking:
                self.seen.append(batch.item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    return Model()


def seen(framework, sanity, validate_every, reload_every, path=None, **more):
    torch.manual_seed(0)
    settings = {"num_sanity_val_steps": sanity, "check_val_every_n_epoch": validate_every} | QUIET | more
    run = framework.Trainer(accelerator="cpu", max_epochs=9, reload_dataloaders_every_n_epochs=reload_every, **settings)
    run.fit(model := model_for(framework), ckpt_path=path)
    return model.seen


CASES = [(1, 1, 0), (0, 1, 2), (1, 1, 2), (1, 3, 4), (1, 2, 1), (0, 3, 4), (0, 2, 2)]


@pytest.mark.lightning_trainer
@pytest.mark.parametrize("case", CASES)
def test_steps_get_the_loaders_that_they_would_under_lightning(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = seen(pytest.importorskip("lightning.pytorch"), *case)
    ours = seen(pl, *case)
    assert list(map(int, ours)) == list(map(int, theirs))
    if case[2] == 0:  # Lightning starts a reloaded loader twice, and so draws one more seed.
        assert ours == theirs


@pytest.mark.parametrize("case", CASES[1:])
def test_a_resumed_run_gets_the_same_loaders(case):
    def saving(folder):
        callback = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        return {"callbacks": callback, "enable_checkpointing": True}

    whole = seen(pl, *case, **saving("whole"))
    for step in (1, 6, 7, 11):
        rest = seen(pl, *case, f"whole/step={step}.ckpt", **saving(f"from {step}"))
        assert rest == whole[-len(rest) :]


def test_validation_may_begin_and_end_with_a_reload():
    model = model_for(pl)
    model.val_dataloader = lambda: DataLoader(torch.tensor([7.0])) if model.current_epoch in (1, 2) else None
    pl.Trainer(**QUIET, accelerator="cpu", max_epochs=5, reload_dataloaders_every_n_epochs=1).fit(model)
    assert [index for index, value in enumerate(model.seen) if value == 7] == [4, 7]


def test_validation_loaders_are_first_asked_for_in_an_epoch_with_validation():
    asked, model = [], model_for(pl)
    model.val_dataloader = lambda: asked.append(model.current_epoch) or DataLoader(torch.ones(1))
    model.on_validation_epoch_end = lambda: model.log("score", 1.0)
    settings = {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 3, "reload_dataloaders_every_n_epochs": 1}
    settings |= {"callbacks": ModelCheckpoint(monitor="score"), "enable_checkpointing": True}
    pl.Trainer(**QUIET | settings, accelerator="cpu", max_epochs=6).fit(model)
    assert asked == [2, 5]
