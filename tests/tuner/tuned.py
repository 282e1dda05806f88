"""Models for the tuner's tests."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import torchere as pl

from reference import Net, Noisy, dataset


class Tunable(Net):
    """Stand-in for a device that is full: a batch above ``room`` samples raises torch's error, after backward."""

    def __init__(self, lr=0.01, batch_size=4, room=1000, samples=64, dropout=0.0):
        super().__init__(dropout)
        self.lr, self.batch_size, self.room, self.samples = lr, batch_size, room, samples

    def forward(self, batch):
        self.latest_size = len(batch[0])
        if not self.training:
            self.on_after_backward()
        return super().forward(batch)

    def on_after_backward(self):
        if self.latest_size > self.room:
            raise torch.OutOfMemoryError("Stand-in")

    def train_dataloader(self):
        return DataLoader(dataset(self.samples), self.batch_size)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


class Tally:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Restless(Tunable):
    """Changes every kind of state that a search must put back, and its loss depends on each."""

    def __init__(self, **arguments):
        super().__init__(dropout=0.3, **arguments)
        self.net.append(nn.BatchNorm1d(2))
        self.head, self.tally, self.seen, self.scale = None, Tally(), {"sizes": []}, 1.0

    def setup(self, stage):
        if self.head is None:
            self.head = nn.Linear(2, 2)
        self.net[0].bias.register_hook(lambda gradient: gradient / 2)

    def on_train_epoch_start(self):
        self.scale *= 0.9

    def on_train_end(self):
        self.net[0].weight.requires_grad_(False)
        self.net[2].eval()

    def training_step(self, batch, batch_idx):
        assert self.trainer.datamodule.trainer is self.trainer
        self.tally.count += 1
        self.seen["sizes"].append(len(batch[0]))
        loss = nn.functional.mse_loss(self.head(self(batch)), batch[1])
        self.log("loss", loss)
        return loss * self.scale * (1 + 1 / self.tally.count + 1 / len(self.seen["sizes"]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5 ** (epoch + 1))]


class Shuffled(pl.DataModule):
    def __init__(self, batch_size=4):
        self.batch_size, self.generator, self.split = batch_size, torch.Generator().manual_seed(3), None

    def setup(self, stage):
        self.split = self.split or torch.utils.data.random_split(Noisy(80), [64, 16])

    def train_dataloader(self):
        return DataLoader(self.split[0], self.batch_size, shuffle=True, generator=self.generator)

    def val_dataloader(self):
        return DataLoader(self.split[1], self.batch_size)


def assert_same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
