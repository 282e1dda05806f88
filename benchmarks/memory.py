"""What a rank holds under each training type, against what the scheme allows in theory. Linux only."""

import gc
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchere as pl
from benchmarks.measure import QUIET, Row, run_module
from torchere.batches.nesting import local_part, tensors_in

# Whether parameters, gradients and Adam's two moments are sharded.
SCHEMES = {"ddp": (0, 0, 0), "ddp_zero1": (0, 0, 1), "ddp_sharded": (0, 1, 1), "fsdp": (1, 1, 1)}
CASES = [*((strategy, "32-true") for strategy in SCHEMES), ("fsdp", "bf16-mixed")]
BLOCKS = 96


class Stack(pl.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def configure_model(self) -> None:
        self.blocks = nn.Sequential(*(self.shard(nn.Linear(self.width, self.width, bias=False)) for _ in range(BLOCKS)))

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return (self.blocks(batch) - batch).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 1e-5)

    def on_train_end(self) -> None:
        gradients = (parameter.grad for parameter in self.parameters() if parameter.grad is not None)
        state = tensors_in(list(self.trainer.optimizers[0].state.values()))
        self.held = [size_of(self.parameters()), size_of(gradients), size_of(state)]
        self.peak = resident("VmHWM")


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(local_part(tensor).nbytes for tensor in tensors)


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_on_each_rank(strategy: str, precision: str, ranks: int, width: int) -> None:
    for size in (8, width):  # The first run loads the code.
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, model = resident("VmRSS"), Stack(size)
        options = {"strategy": strategy, "precision": precision, "devices": ranks}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, **options, **QUIET)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(3 * ranks, size)))
    of_ranks = trainer.strategy.gather_objects([*model.held, model.peak - before])
    if trainer.is_global_zero:
        print(json.dumps([max(values) for values in zip(*of_ranks, strict=True)]))


def memory_per_rank(quick: bool) -> Iterator[Row]:
    width = 16 if quick else 1024
    whole = BLOCKS * width * width * 4
    for ranks in (2,) if quick else (2, 4):
        for strategy, precision in CASES[-1:] if quick else CASES:
            # Without this setting, malloc keeps what tensors have freed, and the peak would show its habits.
            *held, peak = run_module(__name__, strategy, precision, ranks, width, MALLOC_MMAP_THRESHOLD_="65536")
            allowed = [
                copies * whole / ranks**shared for copies, shared in zip((1, 1, 2), SCHEMES[strategy], strict=True)
            ]
            title = f"{strategy} in {precision} on {ranks} ranks"
            worst = max(found / theory for found, theory in zip(held, allowed, strict=True))
            sizes = "parameters {:.0f}, gradients {:.0f}, optimizer {:.0f} MiB".format(*(size / 2**20 for size in held))
            yield Row(f"{title}: held / theory, worst of the three", worst, sizes, at_most=1.15)
            sizes = f"{peak / 2**20:.0f} of {sum(allowed) / 2**20:.0f} MiB"
            yield Row(f"{title}: peak / theory", peak / sum(allowed), sizes, at_most=1.15)


if __name__ == "__main__":
    measure_on_each_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
