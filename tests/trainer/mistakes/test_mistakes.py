"""A mistake that can be seen gets one warning. Warnings are errors here, so the correct programs get none."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules
from torchmetrics import MeanMetric

from reference import Net, loader, sgd, trainer


@contextmanager
def one_warning(text):
    with pytest.warns(UserWarning, match=text) if text else nullcontext() as caught:
        yield
    assert not text or len(caught) == 1


def one_cycle(optimizer, length):
    return schedules.OneCycleLR(optimizer, 0.1, total_steps=length)


def cyclic(optimizer, length):
    return schedules.CyclicLR(optimizer, 0.01, 0.1, step_size_up=length / 2)


def warm_then_cosine(optimizer, length):
    parts = [schedules.LinearLR(optimizer, total_iters=2), schedules.CosineAnnealingLR(optimizer, length - 2)]
    return schedules.SequentialLR(optimizer, parts, [2])


def linear_function(optimizer, length):
    return schedules.LambdaLR(optimizer, lambda step: 1 - step / length)


@pytest.mark.parametrize("make", [one_cycle, cyclic, schedules.CosineAnnealingLR, warm_then_cosine, linear_function])
@pytest.mark.parametrize(
    ("in_updates", "interval", "warning"),
    [(True, None, "18 updates, but steps once an epoch"), (True, "step", ""), (True, "epoch", ""), (False, None, "")],
)
def test_a_schedule_that_is_sized_in_updates_and_steps_by_epoch(make, in_updates, interval, warning):
    class Model(Net):
        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            scheduler = make(optimizer, self.trainer.estimated_stepping_batches if in_updates else 3)
            return [optimizer], [{"scheduler": scheduler} | ({"interval": interval} if interval else {})]

    with one_warning(warning):
        trainer(max_epochs=3).fit(Model(), loader())


def scheduled(make, **settings):
    class Model(Net):
        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            return [optimizer], [{"scheduler": make(optimizer), **settings}]

    return Model()


def test_a_cosine_that_is_sized_in_epochs_and_steps_by_update():
    with one_warning("as long as the run's 3 epochs"):
        trainer(max_epochs=3).fit(scheduled(lambda o: schedules.CosineAnnealingLR(o, 3), interval="step"), loader())


@pytest.mark.parametrize(("frequency", "warning"), [(1, "steps more often than 'val_loss' is logged"), (2, "")])
def test_a_plateau_that_is_only_a_lack_of_validation(frequency, warning):
    model = scheduled(schedules.ReduceLROnPlateau, monitor="val_loss", frequency=frequency)
    with one_warning(warning):
        trainer(max_epochs=5, check_val_every_n_epoch=2).fit(model, loader(), loader())


@pytest.mark.parametrize(("steps_it", "warning"), [(False, "StepLR never stepped"), (True, "")])
def test_a_manual_step_that_counts_on_the_interval(steps_it, warning):
    model = scheduled(lambda optimizer: schedules.StepLR(optimizer, 1), interval="step")

    def training_step(batch, batch_idx):
        model.manual_backward(model.loss(batch))
        model.optimizers().step()
        if steps_it:
            model.lr_schedulers().step()

    model.automatic_optimization, model.training_step = False, training_step
    with one_warning(warning):
        trainer().fit(model, loader())


def test_a_step_that_forgets_to_return():
    (model := Net()).training_step = lambda batch, batch_idx: None
    with one_warning("has not returned a loss"):
        trainer(max_epochs=2).fit(model, loader())


def replace_head(model):
    model.net[3] = nn.Linear(8, 2)


def replace_head_and_tell_optimizer(model):
    replace_head(model)
    model.trainer.optimizers[0].add_param_group({"params": model.net[3].parameters()})


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (replace_head, "net.3.weight has replaced a parameter"),
        (lambda model: model.load_state_dict(Net().state_dict(), assign=True), "net.0.weight has replaced"),
        (replace_head_and_tell_optimizer, ""),
        (lambda model: model.load_state_dict(Net().state_dict()), ""),
        (lambda model: model.add_module("teacher", nn.Linear(2, 2)), ""),
    ],
)
def test_parameters_that_the_optimizer_does_not_know(change, warning):
    (model := Net()).on_fit_start = lambda: change(model)
    with one_warning(warning):
        trainer(max_epochs=2).fit(model, loader())


class Measuring(Net):
    def __init__(self, paths):
        super().__init__()
        self.metrics, self.paths = nn.ModuleList(MeanMetric() for _ in range(3)), paths

    def measure(self, name, use):
        self.metrics[self.paths[use]].update(use)
        self.log(name, self.metrics[self.paths[use]], on_step=False, on_epoch=True)

    def training_step(self, batch, batch_idx):
        self.measure("train", 0)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.measure("val", 1 + dataloader_idx)


@pytest.mark.parametrize(
    ("paths", "warning"),
    [
        ((0, 1, 2), ""),
        ((0, 0, 2), "as 'train' and as 'val/dataloader_idx_0'"),
        ((0, 1, 1), "as 'val/dataloader_idx_0'"),
    ],
)
@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_one_metric_object_for_two_stages_or_loaders(paths, warning):
    with one_warning(warning):
        trainer(max_epochs=2).fit(Measuring(paths), loader(), [loader(), loader()])


def test_a_large_count_is_not_rounded():
    class Model(Net):
        def validation_step(self, batch, batch_idx):
            self.log("tokens", torch.tensor(2**24 + 1), reduce_fx="sum")

    assert trainer().validate(Model(), loader(8), verbose=False) == [{"tokens": 3 * (2**24 + 1)}]
