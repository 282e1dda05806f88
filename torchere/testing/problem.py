"""The small problem that the kit trains, and its answer from a hand-written loop."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from torchere.module import Module

SAMPLES = 47  # A prime, so that the last batch, the last round and the last update are all short.
LOSS_FACTOR = 1 / 32  # So that no step overflows at a loss scaler's first scale.


def loader(batch_size: int, shuffle: bool = False) -> DataLoader[Any]:
    inputs = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(inputs, inputs[:, :2] - inputs[:, 2:].abs()), batch_size, shuffle)


class _Probe(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        self.seen = inputs.dtype
        return inputs


class Problem(Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), _Probe(), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2))
        generator = torch.Generator().manual_seed(1)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3, generator=generator)

    def forward(self, batch: Any) -> Tensor:
        output: Tensor = self.net(batch[0])
        return output

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return mse_loss(self(batch), batch[1]) * LOSS_FACTOR

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.log("loss", mse_loss(self(batch), batch[1]))
        self.log("samples", len(batch[0]), reduce_fx="sum")
        self.log("dtype is right", float(self.net[1].seen == self.trainer.precision_plugin.dtype), reduce_fx="min")

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.05 / LOSS_FACTOR, momentum=0.5)


def by_hand(batch_size: int, epochs: int, clip: float | None) -> dict[str, Tensor]:
    """The weights after training in float32, in one process, on the CPU."""
    model = Problem()
    optimizer = model.configure_optimizers()
    for batch in list(loader(batch_size)) * epochs:
        optimizer.zero_grad()
        model.training_step(batch, 0).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict()
