"""The average of unusual parameters and buffers, against one that is taken by hand."""

import pytest
import torch
from torch import nn

import torchere as pl
from torchere.callbacks import EMAWeightAveraging, WeightAveraging

from reference import Net, assert_same_weights, loader, trainer


class ByHand(pl.Callback):
    """An exponential average of each parameter object, from the first value that it has after an update."""

    def __init__(self):
        self.averages = {}

    def on_train_round_end(self, trainer, pl_module):
        for parameter in pl_module.parameters():
            if not nn.parameter.is_lazy(parameter):
                value = parameter.detach().clone()
                self.averages[parameter] = 0.75 * self.averages.get(parameter, value) + 0.25 * value


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.net[0], self.net[2] = nn.LazyLinear(8), nn.LazyBatchNorm1d()


class LazyAndLate(Net):
    def __init__(self):
        super().__init__()
        self.late = nn.LazyLinear(2)

    def forward(self, batch):
        self.output = super().forward(batch)  # With its graph, which deepcopy refuses.
        return self.late(self.output) if self.current_epoch else self.output


class Frozen(Net):
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch == 1)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(2, 2) for _ in range(3))
        self.second.weight, self.third.weight.data = self.first.weight, self.first.weight.data

    def forward(self, batch):
        return self.third(self.second(self.first(super().forward(batch))))


class Growing(Net):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[3] = nn.Linear(8, 2)
            self.net.insert(0, nn.Linear(4, 4))
            self.trainer.optimizers = [self.configure_optimizers()]


@pytest.mark.parametrize("cls", [Lazy, LazyAndLate, Frozen, Tied, Growing])
def test_unusual_parameters(cls):
    by_hand, model = ByHand(), cls()
    run = trainer(max_epochs=3, callbacks=[by_hand, EMAWeightAveraging(decay=0.75)], num_sanity_val_steps=0)
    run.fit(model, loader(), loader(12))
    run.save_checkpoint("end.ckpt")
    saved = torch.load("end.ckpt")
    torch.manual_seed(0)
    trainer(max_epochs=3, num_sanity_val_steps=0).fit(plain := cls(), loader(), loader(12))
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter, by_hand.averages[parameter])
        assert saved["state_dict"][name].equal(parameter)
        assert saved["current_model_state"][name].equal(plain.get_parameter(name))


@pytest.mark.parametrize(
    "callback", [WeightAveraging(), WeightAveraging(use_buffers=False), EMAWeightAveraging(decay=0.99)]
)
def test_buffers_that_have_no_average_stay_right(callback):
    class Buffered(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("positions", torch.arange(512))
            self.register_buffer("flags", torch.tensor([True, False]))
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))
            self.register_buffer("queue", torch.zeros(0))

        def on_train_batch_end(self, *_):
            self.queue = torch.cat([self.queue, torch.ones(1)])

    trainer(callbacks=callback).fit(model := Buffered(), loader(), loader(12))
    assert model.positions.equal(torch.arange(512)) and model.flags.tolist() == [True, False]
    assert model.mask.tolist() == [0, -torch.inf] and model.queue.tolist() == [1] * 6


def test_a_subclass_with_its_own_on_fit_start_still_averages():
    class Mine(WeightAveraging):
        def on_fit_start(self, trainer, pl_module):
            pass

    for cls, model in zip((Mine, WeightAveraging), models := (Net(), Net()), strict=True):
        trainer(callbacks=cls()).fit(model, loader())
    assert_same_weights(*models)


@pytest.mark.parametrize("use_buffers", [True, False])
def test_the_same_bits_as_torchs_averaged_model(use_buffers):
    class Normalised(Net):
        def __init__(self):
            super().__init__()
            self.net[2] = nn.BatchNorm1d(8)

        def on_train_batch_end(self, *_):
            expected.update_parameters(self.net)

    model = Normalised()
    expected = torch.optim.swa_utils.AveragedModel(model.net, use_buffers=use_buffers)
    trainer(callbacks=WeightAveraging(use_buffers=use_buffers)).fit(model, loader())
    expected.module[2].num_batches_tracked.fill_(6)  # torch rounds an average of it.
    assert_same_weights(model.net, expected.module)
