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
OF_LARGE_MODELS = {
    **dict.fromkeys(("hsdp", "model_parallel", "deepspeed_stage_3"), (1, 1, 1)),
    "deepspeed_stage_1": (0, 0, 1),
    "deepspeed_stage_2": (0, 1, 1),
}
ON_FOUR_RANKS = [*((strategy, "32-true") for strategy in OF_LARGE_MODELS), ("fsdp", "fp8")]
OPTIONS: dict[str, Any] = {"hsdp": {"shard_group_size": 2}, "model_parallel": {"tensor_parallel_size": 2}}
BLOCKS = 96
FREEING_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536"}
"""Without this, malloc keeps what tensors have freed, and the peak would show its habits."""


class Stack(pl.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def configure_model(self) -> None:
        with self.trainer.init_module(empty_init=self.trainer.strategy.strategy_name == "deepspeed_stage_3"):
            self.blocks = nn.Sequential(*(self.shard(self.layer(index)) for index in range(BLOCKS)))

    def layer(self, index: int) -> nn.Module:
        layer = nn.Linear(self.width, self.width, bias=False)
        if self.device_mesh is None:
            return layer
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        style = RowwiseParallel() if index % 2 else ColwiseParallel()
        return parallelize_module(layer, self.device_mesh["tensor_parallel"], style)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return (self.blocks(batch) - batch).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 1e-5)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.gradients = size_of(self.trainer.strategy.named_gradients().values())

    def on_train_end(self) -> None:
        state = tensors_in(list(self.trainer.optimizers[0].state.values()))
        self.held = [size_of(self.parameters()), self.gradients, size_of(state)]
        self.peak = resident("VmHWM")


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(local_part(tensor).nbytes for tensor in tensors)


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    """Returns the resident memory."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def measure_on_each_rank(strategy: str, precision: str, ranks: int, width: int) -> None:
    for size in (16, width):  # The first run loads the code.
        before, model = reset_peak(), Stack(size)
        chosen = pl.StrategyRegistry.get(strategy, **OPTIONS.get(strategy, {}))
        options = {"strategy": chosen, "precision": precision, "devices": ranks}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, **options, **QUIET)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(3 * ranks, size)))
    of_ranks = trainer.strategy.gather_objects([*model.held, model.peak - before])
    if trainer.is_global_zero:
        print(json.dumps([max(values) for values in zip(*of_ranks, strict=True)]))


def memory_per_rank(quick: bool) -> Iterator[Row]:
    for ranks in (2,) if quick else (2, 4):
        for strategy, precision in CASES[-1:] if quick else CASES:
            yield from _rows(strategy, precision, ranks, 16 if quick else 1024)


def memory_of_large_models(quick: bool) -> Iterator[Row]:
    for strategy, precision in ON_FOUR_RANKS[:1] if quick else ON_FOUR_RANKS:
        yield from _rows(strategy, precision, 4, 16 if quick else 1024)


def _rows(strategy: str, precision: str, ranks: int, width: int) -> Iterator[Row]:
    *held, peak = run_module(__name__, strategy, precision, ranks, width, **FREEING_MALLOC)
    whole, shares = BLOCKS * width * width * 4, OPTIONS.get(strategy, {}).get("shard_group_size", ranks)
    scheme = (SCHEMES | OF_LARGE_MODELS)[strategy]
    allowed = [copies * whole / shares**shared for copies, shared in zip((1, 1, 2), scheme, strict=True)]
    title = f"{strategy} in {precision} on {ranks} ranks"
    worst = max(found / theory for found, theory in zip(held, allowed, strict=True))
    sizes = "parameters {:.0f}, gradients {:.0f}, optimizer {:.0f} MiB".format(*(size / 2**20 for size in held))
    yield Row(f"{title}: held / theory, worst of the three", worst, sizes, at_most=1.15)
    sizes = f"{peak / 2**20:.0f} of {sum(allowed) / 2**20:.0f} MiB"
    yield Row(f"{title}: peak / theory", peak / sum(allowed), sizes, at_most=1.15)


if __name__ == "__main__":
    measure_on_each_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
