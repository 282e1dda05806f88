"""A training program with a command line. It is Lightning's if FRAMEWORK says so, and otherwise torchere's."""

import quick_start  # noqa: F401

import importlib
import os
import sys
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FRAMEWORK = os.environ.get("FRAMEWORK", "torchere")
pl, cli = importlib.import_module(FRAMEWORK), importlib.import_module(f"{FRAMEWORK}.cli")


class Regressor(pl.LightningModule):
    def __init__(self, width: int = 8, inputs: int = 4, note: str = ""):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 2))

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


@dataclass
class Shape:
    width: int = 8
    bias: bool = True


class Injected(Regressor):
    def __init__(
        self,
        activation: nn.Module,
        shape: Shape,
        optimizer: cli.OptimizerCallable = torch.optim.Adam,
        scheduler: cli.LRSchedulerCallable = torch.optim.lr_scheduler.ConstantLR,
        sizes: tuple[int, int] = (1, 2),
        anything=None,
    ):
        super().__init__(shape.width)
        self.save_hyperparameters(ignore=["width", "inputs", "note"])
        self.net[1], self.optimizer, self.scheduler, self.shape = activation, optimizer, scheduler, shape
        self.sizes, self.anything = sizes, anything

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        return [optimizer], [self.scheduler(optimizer)]


class Samples(pl.LightningDataModule):
    def __init__(self, batch_size: int = 4, columns: int = 4):
        super().__init__()
        self.save_hyperparameters()
        generator = torch.Generator().manual_seed(1)
        self.features = columns
        self.data = TensorDataset(*(torch.randn(23, size, generator=generator) for size in (columns, 2)))

    def train_dataloader(self):
        return DataLoader(self.data, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.data, self.hparams.batch_size)


if __name__ == "__main__":
    done = cli.LightningCLI(Regressor, Samples)
    if done.subcommand == "fit":
        done.trainer.validate(done.model, datamodule=done.datamodule, verbose=False)
    if done.trainer.is_global_zero:
        torch.save(done.model.state_dict(), "weights.pt")
        print("Lightning's modules:", [name for name in ("lightning", "pytorch_lightning") if name in sys.modules])
