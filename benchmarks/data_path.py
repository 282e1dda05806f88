"""How much of the loading, and of the copying to a GPU, the data path hides."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torchere as pl
from benchmarks.measure import QUIET, Row, interleaved, listing


class Product(pl.Module):
    """A step that is ``repeats`` matrix products. It times the epoch itself, to leave out setting up."""

    def __init__(self, width: int, repeats: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("matrix", torch.randn(width, width))
        self.repeats = repeats
        self.seconds = 0.0

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        for _ in range(self.repeats):
            product = self.matrix @ self.matrix
        return self.scale * (product[0, 0] + batch[0])

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.0)

    def on_train_epoch_start(self) -> None:
        self.seconds = -now(self.device)

    def on_train_epoch_end(self) -> None:
        self.seconds += now(self.device)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def with_trainer(model: Product, batches: Callable[[], Any], steps: int, **arguments: Any) -> float:
    pl.Trainer(max_epochs=1, devices=1, **QUIET, **arguments).fit(model, batches())
    return model.seconds / steps


def by_hand(model: Product, batches: Any, device: torch.device) -> float:
    optimizer = model.to(device).configure_optimizers()
    began = now(device)
    for batch in batches:
        optimizer.zero_grad()
        model.training_step(batch.to(device, non_blocking=True), 0).backward()
        optimizer.step()
    return (now(device) - began) / len(batches)


def slow_loading(quick: bool) -> Iterator[Row]:
    """A loader that waits, as on a network, for as long as a step takes."""
    model, steps, ready = Product(384, 8), 4 if quick else 60, [torch.zeros(1)] * 30
    wait = interleaved({"step": partial(by_hand, model, ready, torch.device("cpu"))}, 3)["step"]

    def batches() -> Iterator[Tensor]:
        for _ in range(steps):
            time.sleep(wait)
            yield ready[0]

    fit = partial(with_trainer, model, batches, steps, accelerator="cpu")
    seconds = interleaved(
        {f"prefetch_batches={n}": partial(fit, prefetch_batches=n) for n in (0, 2)}, 1 if quick else 7
    )
    without, ahead = seconds.values()
    yield Row("Loading as long as the step: speed-up from a loading thread", without / ahead, listing(seconds), 1.8)


def slow_copying(quick: bool) -> Iterator[Row]:
    """Batches in pinned memory, of a size that takes as long to copy as a step takes to compute."""
    device, steps = torch.device("cpu" if quick else "cuda"), 2 if quick else 60
    zeros = partial(torch.zeros, pin_memory=not quick)
    model, probe = Product(8 if quick else 4096, 4), zeros(8 if quick else 2**26)
    idle = Product(1, 1)
    probes = {"step": partial(by_hand, model, [probe[:1]] * 20, device)}
    times = interleaved(probes | {"copy": partial(by_hand, idle, [probe] * 20, device)}, 3)
    batches = [zeros(1 + int(len(probe) * times["step"] / times["copy"]))] * steps
    rivals = {
        "a loop without overlap": partial(by_hand, model, batches, device),
        "Trainer": partial(with_trainer, model, lambda: batches, steps, accelerator=device.type),
    }
    seconds = interleaved(rivals, 5)
    without, ahead = seconds.values()
    details = f"{listing(seconds)}; batches of {batches[0].nbytes / 2**20:.0f} MiB"
    yield Row("Copy as long as the compute: speed-up from the side stream", without / ahead, details, 1.8)
