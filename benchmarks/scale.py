"""A rank's host time and bytes by the number of ranks. Simulated: it shows torchere's own work, and no network."""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, RandomSampler

import torchere as pl
from benchmarks import tiny
from benchmarks.fake_ranks import FakeJob
from benchmarks.measure import QUIET, Row, run_module

WORLD_SIZES = (8, 128, 1024)
BATCH_SIZE = 16
WARM_UP = 4
STRIDE = 64
"""The loader cuts out batches every so many steps, and is two strides ahead. Whole strides are measured."""


class Cost(NamedTuple):
    seconds: float
    bytes: float


class OwnSampler(RandomSampler):
    """Shuffles as its base does, but torchere cannot know that."""

    def __iter__(self) -> Iterator[int]:
        yield from super().__iter__()


class Metered(pl.Module):
    def __init__(self, job: FakeJob, steps: int) -> None:
        super().__init__()
        self.net, self.job, self.steps = tiny.network(), job, steps
        self.mark = Cost(0, 0)
        self.costs: dict[str, Cost] = {}

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        if batch_idx == WARM_UP:
            self.lap("warm-up")
        elif batch_idx == WARM_UP + self.steps:
            self.lap("step", self.steps)
        loss = mse_loss(self.net(batch), batch)
        self.log("loss", loss)
        self.log("synced", loss, sync_dist=True)
        self.log("of_epoch", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> Any:
        return tiny.optimizer_for(self)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.trainer.read_metric("loss")  # As a callback that monitors every step does.
        if batch_idx == WARM_UP + self.steps:
            self.lap("last step")
            self.trainer.save_checkpoint(Path(self.trainer.default_root_dir, "within.ckpt"))
            self.lap("save")

    def lap(self, name: str, count: int = 1) -> None:
        """Note what each of the ``count`` things since the last lap has cost."""
        before, self.mark = self.mark, Cost(self.job.clock(), self.job.bytes)
        self.costs[name] = Cost((self.mark.seconds - before.seconds) / count, (self.mark.bytes - before.bytes) / count)


def costs_of_ranks(world_size: int, steps: int, own_sampler: bool = False) -> list[dict[str, Cost]]:
    """Those of rank 0 and of the last rank. The dataset is the same at every size, and outlasts the run."""
    samples = range((WARM_UP + steps + (0 if own_sampler else 3 * STRIDE) + 2) * BATCH_SIZE * max(WORLD_SIZES))
    job, batch, found = FakeJob(world_size), torch.randn(BATCH_SIZE, 32), []
    for rank in (0, world_size - 1):
        torch.manual_seed(0)
        order: dict[str, Any] = {"sampler": OwnSampler(samples)} if own_sampler else {"shuffle": True}
        loader = DataLoader(samples, BATCH_SIZE, collate_fn=lambda _: batch, **order)  # type: ignore[arg-type, var-annotated]
        with job.as_rank(rank), tempfile.TemporaryDirectory() as folder:
            options = QUIET | {"logger": pl.loggers.CSVLogger(folder), "log_every_n_steps": 1}
            strategy = pl.strategies.DDPStrategy(ddp_comm_hook=job.average_gradients)
            trainer = pl.Trainer(
                accelerator="cpu", strategy=strategy, max_steps=WARM_UP + steps + 1, default_root_dir=folder, **options
            )
            trainer.fit(model := Metered(job, steps), loader)
        found.append(model.costs)
    return found


def measure(quick: bool) -> dict[str, list[float]]:
    """For each world size, the median of rounds in which the sizes take turns. One more round warms up."""
    figures: dict[str, dict[int, list[float]]] = {}
    rounds = 1 if quick else 7
    for _ in range(rounds + (not quick)):
        for size in WORLD_SIZES:
            for own_sampler, steps in ((False, STRIDE * (1 if quick else 4)), (True, 4 if quick else STRIDE)):
                for rank, costs in zip(
                    ("rank 0", "the last rank"), costs_of_ranks(size, steps, own_sampler), strict=True
                ):
                    for part in ("step",) if own_sampler else ("step", "save"):
                        title = f"a {part}{' with a sampler of your own' * own_sampler}, on {rank}"
                        for unit, value in zip(("Host time", "Bytes"), costs[part], strict=True):
                            figures.setdefault(f"{unit} for {title}", {}).setdefault(size, []).append(value)
    return {name: [statistics.median(v[-rounds:]) for v in of_sizes.values()] for name, of_sizes in figures.items()}


def simulated_ranks(quick: bool) -> Iterator[Row]:
    for title, values in run_module(__name__, int(quick)).items():
        scale, unit = (1, "B") if title.startswith("Bytes") else (1e6, "µs")
        details = ", ".join(
            f"{value * scale:,.0f} {unit} at {size:,}" for size, value in zip(WORLD_SIZES, values, strict=True)
        )
        name = f"Simulated, {WORLD_SIZES[-1]:,} ranks against {WORLD_SIZES[0]}. {title}"
        yield Row(name, values[-1] / values[0], details, at_most=1.5 if "a step, " in title else None)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(measure(quick=bool(int(sys.argv[1])))))
