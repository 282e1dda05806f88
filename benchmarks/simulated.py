"""Overlap in the simulated GPU's virtual time. It shows that the streams are ordered well, and nothing about speed."""

import json
import os
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import torchere as pl
from benchmarks.measure import QUIET, Row, run_module

ACTIVATE = Path(__file__).parent.parent / "tests" / "simulated_gpu" / "activate"
STEPS = 40
MILLISECONDS = 1.0
"""For a step's compute, and for its copy: the simulated bus moves 10 MB in that time."""


class Busy(pl.Module):
    def __init__(self, step_waits: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.gpu = import_module("simulated_gpu")
        self.step_waits = step_waits
        self.milliseconds = 0.0

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self.gpu.device_work(MILLISECONDS)
        loss = self.weight * (batch[0] if isinstance(batch, list) else batch)[0, 0]
        if self.step_waits:
            loss.item()
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.0)

    def on_train_epoch_start(self) -> None:
        self.milliseconds = -self.gpu.now()

    def on_train_epoch_end(self) -> None:
        self.milliseconds += self.gpu.now()


def speed_up_from_side_stream(loader_of: Callable[[Tensor], Any], step_waits: bool = False, **arguments: Any) -> float:
    """Against a hand-written loop with pinned, asynchronous copies on its one stream. A batch is two of the rows."""
    loader = loader_of(torch.ones(int(MILLISECONDS * 1e7) // 8).expand(2 * STEPS, -1))
    by_hand = Busy(step_waits).cuda()
    optimizer = by_hand.configure_optimizers()
    by_hand.on_train_epoch_start()
    for batch in loader:
        optimizer.zero_grad()
        moved = pl.data.map_tensors(batch, lambda tensor: tensor.contiguous().pin_memory().cuda(non_blocking=True))
        by_hand.training_step(moved, 0).backward()
        optimizer.step()
    by_hand.on_train_epoch_end()
    pl.Trainer(accelerator="cuda", devices=1, max_epochs=1, **QUIET, **arguments).fit(model := Busy(step_waits), loader)
    return by_hand.milliseconds / model.milliseconds


def simulated_overlap(quick: bool) -> Iterator[Row]:
    paths = os.pathsep.join(filter(None, [str(ACTIVATE), os.environ.get("PYTHONPATH")]))
    for title, ratio in run_module(__name__, PYTHONPATH=paths).items():
        name = f"Simulated, copy as long as the compute, {title}: speed-up from the side stream"
        yield Row(
            name, ratio, f"{STEPS} steps, in virtual time", None if title == "each step waits, no workers" else 1.8
        )


if __name__ == "__main__":
    ratios = {
        f"{'each step waits' if waits else 'no step waits'}, {'one worker' if workers else 'no workers'}": (
            speed_up_from_side_stream(lambda rows, n=workers: DataLoader(rows, 2, num_workers=n), waits)
        )
        for waits in (False, True)
        for workers in (0, 1)
    }
    print(json.dumps(ratios))
