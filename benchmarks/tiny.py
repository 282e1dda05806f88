"""One tiny model, trained by hand and by each framework. Each function returns the seconds that a step took."""

import logging
import tempfile
import warnings
from importlib import import_module
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from benchmarks.measure import QUIET

Batches = list[tuple[Tensor, Tensor]]


def batches(count: int) -> Batches:
    return [(torch.randn(32, 32), torch.randn(32, 32))] * count


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))


def optimizer_for(net: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(net.parameters(), 1e-4)


def package(name: str) -> Any:
    found = import_module({"Lightning": "lightning.pytorch"}.get(name, name))
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    return found


def by_hand(data: Batches, net: Any = None, optimizer: Any = None, backward: Any = Tensor.backward) -> float:
    net = net or network()
    optimizer = optimizer or optimizer_for(net)
    began = perf_counter()
    for inputs, targets in data:
        optimizer.zero_grad()
        backward(mse_loss(net(inputs), targets))
        optimizer.step()
    return (perf_counter() - began) / len(data)


def validation_by_hand(data: Batches) -> float:
    net, total, began = network(), 0.0, perf_counter()
    with torch.inference_mode():
        for inputs, targets in data:
            total += mse_loss(net(inputs), targets)
    return (perf_counter() - began) / len(data)


def module_for(pl: Any, logs: int) -> Any:
    class Tiny(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net, self.names = network(), ["first", "second", "third"][:logs]

        def training_step(self, batch: Any, batch_idx: int) -> Tensor:
            loss = mse_loss(self.net(batch[0]), batch[1])
            for name in self.names:
                self.log(name, loss)
            return loss

        def validation_step(self, batch: Any, batch_idx: int) -> None:
            self.log("val_loss", mse_loss(self.net(batch[0]), batch[1]))

        def configure_optimizers(self) -> Any:
            return optimizer_for(self)

        def start(self) -> None:
            self.seconds = -perf_counter()

        def stop(self) -> None:
            self.seconds += perf_counter()

        on_train_start = on_validation_start = start
        on_train_end = on_validation_end = stop

    return Tiny()


class Ready:
    """Batches that Lightning does not take for a list of loaders."""

    def __init__(self, data: Batches) -> None:
        self.data = data

    def __iter__(self) -> Any:
        return iter(self.data)

    def __len__(self) -> int:
        return len(self.data)


def with_trainer(
    name: str, data: Batches, logs: int = 0, epochs: int = 1, call: str = "fit", **arguments: Any
) -> float:
    pl = package(name)
    with tempfile.TemporaryDirectory() as folder:
        options = QUIET | {"accelerator": "cpu", "max_epochs": epochs, "default_root_dir": folder} | arguments
        getattr(pl.Trainer(**options), call)(model := module_for(pl, logs), Ready(data))
    return model.seconds / (len(data) * epochs)


def with_fabric(data: Batches, name: str = "lightning") -> float:
    fabric, net = package(name).Fabric(accelerator="cpu"), network()
    return by_hand(data, *fabric.setup(net, optimizer_for(net)), fabric.backward)


def with_fabric_and_loader(name: str, data: Batches) -> float:
    """``name`` is that of a package with a Fabric."""
    fabric, net = package(name).Fabric(accelerator="cpu"), network()
    loader = fabric.setup_dataloaders(loader_of(data))
    return by_hand(loader, *fabric.setup(net, optimizer_for(net)), fabric.backward)


def loader_of(data: Batches) -> Any:
    return torch.utils.data.DataLoader(data, batch_size=None)


def with_accelerate(data: Batches) -> float:
    accelerator, net = package("accelerate").Accelerator(cpu=True), network()
    return by_hand(data, *accelerator.prepare(net, optimizer_for(net)), accelerator.backward)


def with_ignite(data: Batches) -> float:
    net = network()
    engine = package("ignite.engine").create_supervised_trainer(net, optimizer_for(net), mse_loss)
    began = perf_counter()
    engine.run(data)
    return (perf_counter() - began) / len(data)
