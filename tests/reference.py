"""A small model, its data, and the hand-written PyTorch loop that torchere must agree with."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import torchere as pl

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def trainer(**arguments):
    """A Trainer that prints and writes nothing, for one epoch on the CPU, unless told otherwise."""
    return pl.Trainer(**QUIET | {"accelerator": "cpu", "max_epochs": 1} | arguments)


def dataset(samples=23):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(samples, 4, generator=generator), torch.randn(samples, 2, generator=generator))


def loader(batch_size=4, samples=23, **arguments):
    return DataLoader(dataset(samples), batch_size=batch_size, **arguments)


def numbers(values, batch_size=1, **arguments):
    return DataLoader(torch.tensor(list(values), dtype=torch.float32), batch_size, **arguments)


class Stream(IterableDataset):
    """A dataset without a length."""

    def __init__(self, items):
        self.items = list(items)

    def __iter__(self):
        return iter(self.items)


class Noisy(Dataset):
    """Augments with all three global generators. Each sample comes with its index."""

    def __init__(self, samples=23, noise=0.1):
        self.plain, self.noise = dataset(samples), noise

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        inputs, targets = self.plain[index]
        if self.noise:
            inputs = inputs + self.noise * (torch.randn(4) + random.random() + np.random.rand())
        return inputs, targets, index


def network(dropout=0.0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(2)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


class Net(pl.Module):
    def __init__(self, dropout=0.0, optimizer=sgd):
        super().__init__()
        self.net = network(dropout)
        self.make_optimizer = optimizer

    def forward(self, batch):
        return self.net(batch[0])

    def loss(self, batch):
        return mse_loss(self(batch), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Thorough(Net):
    """Has every kind of state that a resume must restore: noise, buffers, moments, schedules and running metrics."""

    def __init__(self):
        super().__init__(dropout=0.3, optimizer=adam)
        self.register_buffer("history", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * (1 + random.random() + np.random.rand())
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.history = 0.5 * self.history + self.trainer.callback_metrics["loss"].item()

    def configure_optimizers(self):
        optimizer, schedules = super().configure_optimizers(), torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedules.ExponentialLR(optimizer, 0.97), "interval": "step"},
            schedules.ExponentialLR(optimizer, 0.9),
            {"scheduler": schedules.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0), "monitor": "loss"},
        ]


class Scalar(pl.Module):
    """One weight, from 0, whose gradient is the mean of the batch. With a rate of 1, it ends on minus their sum."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.gradients = []

    def training_step(self, batch, batch_idx):
        return self.weight * batch.mean()

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(self.weight.grad.item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Adversaries(pl.Module):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.maker, self.judge = network(), nn.Linear(2, 1)
        nn.init.ones_(self.judge.weight), nn.init.zeros_(self.judge.bias)

    def losses(self, batch):
        return (
            lambda: -self.judge(self.maker(batch[0])).sigmoid().mean(),
            lambda: (self.judge(self.maker(batch[0]).detach()).sigmoid() - self.judge(batch[1]).sigmoid()).mean(),
        )

    def training_step(self, batch, batch_idx):
        for optimizer, loss in zip(self.optimizers(), self.losses(batch), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss())
                self.clip_gradients(optimizer, 0.1)
                optimizer.step()
        self.log("samples", len(batch[0]), on_step=False, on_epoch=True, reduce_fx="sum")

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1, momentum=0.9) for part in (self.maker, self.judge)]


def plain_loop(batches, epochs=1, dropout=0.0, optimizer=sgd, clip=None, precision="32-true", device="cpu"):
    """Returns the trained network."""
    size, kind = precision.split("-")
    dtype = {"32": torch.float32, "64": torch.float64, "16": torch.float16, "bf16": torch.bfloat16}[size]
    stored = dtype if kind == "true" else torch.float32
    net = network(dropout).to(device, stored)
    optimizer = optimizer(net.parameters())
    scaler = torch.amp.GradScaler(device, enabled=precision == "16-mixed", init_scale=1024)
    for _ in range(epochs):
        for inputs, targets in batches:
            optimizer.zero_grad()
            with torch.autocast(device, dtype if kind == "mixed" else None, enabled=kind == "mixed"):
                loss = mse_loss(net(inputs.to(device, stored)), targets.to(device, stored))
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(net.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
    return net.cpu()


def fp16(init_scale=1024, device="cpu", **arguments):
    """Mixed precision that starts at the plain loop's scale, at which these models skip no step."""
    return pl.plugins.MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale, **arguments))


def whole(tensors):
    """On the CPU, and gathered from all ranks if they are sharded."""
    return pl.data.map_tensors(
        tensors, lambda t: t.to(t.device_mesh.device_type).full_tensor().cpu() if hasattr(t, "full_tensor") else t.cpu()
    )


def assert_same_weights(first, second, tolerance=0.0):
    for (name, one), other in zip(whole(first.state_dict()).items(), whole(second.state_dict()).values(), strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}")
