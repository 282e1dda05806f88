"""The peak of a rank's memory while a model from the meta device is set up, loaded and saved. Linux only."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchere as pl
from benchmarks.measure import QUIET, Row, run_module
from benchmarks.memory import BLOCKS, FREEING_MALLOC, reset_peak, resident
from torchere.strategies import FSDPStrategy

RANKS = 4
COPIES = {
    "Set-up, by reset_parameters": 1,
    "Load from safetensors": 1,
    "Load from one checkpoint file": 1,
    "Load from a sharded checkpoint": 1,
    "Resume from one checkpoint file": 3,
    "Resume from a sharded checkpoint": 3,
    "Sharded save": 3,
}
"""How many shares of the weights' size a rank must hold: the weights, and Adam's two moments."""


class Stack(pl.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(BLOCKS)))

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return (self.blocks(batch) - batch).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 1e-5)

    def on_fit_start(self) -> None:
        self.peak = resident("VmHWM")


def fit(
    width: int, steps: int, weights: Path | None = None, ckpt_path: Path | None = None, files: str = "sharded"
) -> Any:
    """Returns the Trainer, and the resident memory before the model was built."""
    strategy = FSDPStrategy(state_dict_type=files)
    trainer = pl.Trainer(accelerator="cpu", strategy=strategy, devices=RANKS, max_steps=steps, **QUIET)
    before = reset_peak()
    with trainer.init_module(empty_init=True):
        model = Stack(width)
    if weights:
        pl.utilities.load_weights(model, weights)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(RANKS, width)), ckpt_path=ckpt_path)
    return trainer, before


def peaks_of(width: int, folder: Path) -> list[int]:
    """In the order of ``COPIES``."""
    from safetensors.torch import save_file

    whole, sharded, tensors = (folder / name for name in ("whole.ckpt", "sharded.ckpt", "model.safetensors"))

    def of_saving() -> int:
        trainer, before = fit(width, 1)
        reset_peak()
        trainer.save_checkpoint(sharded)
        return resident("VmHWM") - before

    def write_other_files() -> None:
        trainer, _ = fit(width, 1, files="full")
        trainer.save_checkpoint(whole)
        if trainer.is_global_zero:
            save_file(torch.load(whole, mmap=True)["state_dict"], tensors)
        trainer.strategy.barrier()

    def until_fit_starts(**source: Any) -> int:
        trainer, before = fit(width, 0, **source)
        return int(trainer.lightning_module.peak - before)

    saving = of_saving()
    write_other_files()
    loading = [until_fit_starts(weights=path) for path in (None, tensors, whole, sharded)]
    return [*loading, *(until_fit_starts(ckpt_path=path) for path in (whole, sharded)), saving]


def setting_up_and_saving(quick: bool) -> Iterator[Row]:
    width = 16 if quick else 1024
    with tempfile.TemporaryDirectory() as folder:
        peaks = run_module(__name__, width, folder, **FREEING_MALLOC)
    for (what, copies), peak in zip(COPIES.items(), peaks, strict=True):
        theory = copies * BLOCKS * width * width * 4 / RANKS
        sizes = f"{peak / 2**20:.0f} of {theory / 2**20:.0f} MiB"
        yield Row(f"{what}, under fsdp on {RANKS} ranks: peak / theory", peak / theory, sizes, at_most=1.25)


if __name__ == "__main__":
    for size in (16, int(sys.argv[1])):  # The first turn loads the code.
        own = torch.tensor(peaks_of(size, Path(sys.argv[2])))
    torch.distributed.all_reduce(own, torch.distributed.ReduceOp.MAX)
    if torch.distributed.get_rank() == 0:
        print(json.dumps(own.tolist()))
