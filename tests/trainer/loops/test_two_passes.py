"""Sharpness-aware minimisation in each way that programs write it, against a hand-written loop."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import StepLR

import torchere as pl

from reference import Net, assert_same_weights, fp16, loader, network, plain_loop, trainer


class SharpnessAware(torch.optim.Optimizer):
    requires_closure = False

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.weights = self.param_groups[0]["params"]

    @torch.no_grad()
    def first_step(self):
        norm = nn.utils.get_total_norm([weight.grad for weight in self.weights])
        self.climbs = [0.5 * weight.grad / norm for weight in self.weights]
        for weight, climb in zip(self.weights, self.climbs, strict=True):
            weight += climb
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for weight, climb in zip(self.weights, self.climbs, strict=True):
            weight -= climb + 0.1 * weight.grad
        self.zero_grad()

    def step(self, closure=None):
        self.first_step()
        closure()
        self.second_step()


def by_hand(batches):
    optimizer = SharpnessAware((net := network()).parameters())
    for inputs, targets in batches:
        for move in (optimizer.first_step, optimizer.second_step):
            mse_loss(net(inputs), targets).backward()
            move()
    return net


class Manual(Net):
    automatic_optimization = False

    def __init__(self, use_pl_optimizer=True):
        super().__init__(optimizer=SharpnessAware)
        self.use_pl_optimizer = use_pl_optimizer

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(self.use_pl_optimizer)
        for move in (optimizer.first_step, optimizer.second_step):
            self.manual_backward(self.loss(batch))
            move()


class InOptimizerStep(Net):
    def configure_optimizers(self):
        optimizer = SharpnessAware(self.parameters())
        return [optimizer], [{"scheduler": StepLR(optimizer, 1), "interval": "step"}]

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        for move in (optimizer.first_step, optimizer.second_step):
            optimizer_closure()
            move()


class ByClosure(Net):
    def configure_optimizers(self):
        optimizer = SharpnessAware(self.parameters())
        optimizer.requires_closure = True
        return optimizer


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize(("kind", "accumulate"), [(Manual, 1), (InOptimizerStep, 2), (ByClosure, 1), (ByClosure, 2)])
def test_both_passes_are_made(kind, accumulate):
    (run := trainer(accumulate_grad_batches=accumulate)).fit(model := kind(), loader())
    assert_same_weights(model.net, by_hand(loader(4 * accumulate)), 1e-6)
    assert all(config.scheduler.last_epoch == run.global_step for config in run.lr_scheduler_configs)


@pytest.mark.parametrize("make", [Manual, lambda: Manual(use_pl_optimizer=False), InOptimizerStep, ByClosure])
def test_loss_scaling_is_refused(make):
    with pytest.raises(pl.ConfigurationError, match=r"SharpnessAware.*16-mixed.*bf16-mixed"):
        trainer(precision=fp16()).fit(make(), loader())


def test_a_step_that_misses_its_closure_is_told_how_to_get_one():
    with pytest.raises(TypeError) as raised:
        trainer().fit(Net(optimizer=SharpnessAware), loader())
    assert "SharpnessAware.step was given no closure" in raised.value.__notes__[0]


class Stepping(Net):
    automatic_optimization = False

    def __init__(self, step):
        super().__init__()
        self.step = step

    def training_step(self, batch, batch_idx):
        self.step(self, self.loss(batch), self.trainer.optimizers[0], batch_idx)


def test_a_plain_step_of_scaled_gradients_is_refused():
    def step(model, loss, optimizer, _):
        optimizer.zero_grad()
        model.manual_backward(loss)
        optimizer.step()

    with pytest.raises(pl.ConfigurationError, match=r"without the step\(\) of self.optimizers\(\)"):
        trainer(precision=fp16()).fit(Stepping(step), loader())


def test_a_step_may_drive_the_scaler_itself():
    def step(model, loss, optimizer, _):
        optimizer.zero_grad()
        model.manual_backward(loss)
        model.trainer.scaler.step(optimizer)
        model.trainer.scaler.update()
        torch.clear_autocast_cache()

    trainer(precision=fp16()).fit(model := Stepping(step), loader())
    assert_same_weights(model.net, plain_loop(loader(), precision="16-mixed"), 1e-3)


def test_a_step_may_clamp_weights_while_it_accumulates():
    def step(model, loss, optimizer, batch_idx):
        model.manual_backward(loss / 2)
        if batch_idx % 2:
            model.optimizers().step()
            optimizer.zero_grad()
        with torch.no_grad():
            model.net[0].weight.clamp_(-9, 9)

    trainer(precision=fp16()).fit(model := Stepping(step), loader(samples=24))
    assert_same_weights(model.net, plain_loop(loader(8, 24)), 1e-2)


def test_a_plain_backward_pass_gets_a_warning_where_it_matters():
    def step(model, loss, optimizer, _):
        optimizer.zero_grad()
        loss.backward()
        model.optimizers().step()

    trainer().fit(model := Stepping(step), loader())
    assert_same_weights(model.net, plain_loop(loader()))
    with pytest.warns(UserWarning, match=r"self.manual_backward\(loss\) in place of loss.backward"):
        trainer(precision=fp16()).fit(Stepping(step), loader())
